//go:build linux

package fault

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"slices"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet"
	"github.com/sdpnet/sdpnet/internal/test/testenv"
	"github.com/sdpnet/sdpnet/internal/test/testnet"
)

// TestSoak runs two echo servers and two clients, each client against both.
// One of each is killed or stopped again and again. No byte may be wrong
// anywhere, nothing may fail between the two that are left alone, and those
// must end with what they began with.
func TestSoak(t *testing.T) {
	duration := testenv.Scale(3*time.Second, 15*time.Second)
	if s := os.Getenv("SDPNET_TEST_SOAK"); s != "" {
		var err error
		duration, err = time.ParseDuration(s)
		require.NoError(t, err)
	}
	t.Parallel()
	onFastNetworks(t, func(t *testing.T, network string) {
		seed, _ := testenv.Seed(t)
		random := rand.New(rand.NewPCG(seed, 0))
		anyPort := testnet.OwnPort(t, network)
		var env []string
		if testenv.Anchored(network) {
			testenv.NeedRandomMoves(t)
			env = []string{restless}
		}
		start := func(t *testing.T) remote { return startAs(t, testenv.Spec{Env: env}) }
		server, client := start(t), start(t)
		env = append(env, defaultTimeout) // also on an emulated machine
		doomedServer, doomedClient := start(t), start(t)
		safe, doomed := server.serve(testnet.Auto, anyPort), doomedServer.serve(testnet.Auto, anyPort)
		before := [2]usage{server.baseline(network, safe), client.baseline(network, safe)}
		for _, c := range []remote{client, doomedClient} {
			c.do("soak", network, safe, doomed, random.Int32())
		}

		kills, stops := 0, 0
		for end := time.Now().Add(duration); time.Now().Before(end); {
			time.Sleep(time.Duration(random.Int64N(int64(testenv.Scale(400*time.Millisecond, 4*time.Second)))))
			victim := []*remote{&doomedServer, &doomedClient}[random.IntN(2)]
			if random.IntN(4) == 0 {
				victim.Stop()
				time.Sleep(time.Duration(random.Int64N(int64(400 * time.Millisecond))))
				victim.Continue()
				stops++
				continue
			}
			victim.Kill()
			require.Empty(t, victim.Stderr(), "it had failed before it was killed")
			victim.Release()
			kills++
			if *victim = start(t); victim == &doomedClient {
				victim.do("soak", network, safe, doomed, random.Int32())
			} else {
				testenv.Eventually(t, func() error { _, err := victim.try("listen", testnet.Auto, doomed); return err })
				victim.do("serve")
			}
		}
		doomedClient.do("finish")
		// On an emulated machine, few sessions outlast the making of a link.
		if testenv.Anchored(network) && (!testenv.Slow() || testenv.Long()) {
			testenv.Eventually(t, func() error { _, err := client.try("has-moved-down"); return err })
		}
		t.Logf("%v, %d kills, %d stops; the client that was left alone saw %s", duration, kills, stops, client.do("finish"))
		server.returnsTo(before[0])
		client.returnsTo(before[1])
	})
}

// A soakClient makes mixed traffic. It panics at a fault, so that a kill
// cannot hide one that it has seen.
type soakClient struct {
	stop                  context.CancelFunc
	workers               []*testnet.Call
	completed, cut, bytes atomic.Int64
	movedDown             atomic.Int64 // small exchanges that took TCP though their stream had moved
}

func startSoak(network, safe, doomed string, seed uint64) *soakClient {
	ctx, stop := context.WithCancel(context.Background())
	s := &soakClient{stop: stop}
	for i := range testenv.Scale[uint64](8, 2) {
		random, address := rand.New(rand.NewPCG(seed, i)), []string{safe, doomed}[i%2]
		s.workers = append(s.workers, testnet.Go(func() error {
			for ctx.Err() == nil {
				via := []string{network, network, network, testnet.Hasty, "tcp"}[random.IntN(5)]
				err := s.session(random, via, address)
				switch {
				case err == nil:
					s.completed.Add(1)
				case address == doomed && !errors.Is(err, testnet.ErrCorrupt) &&
					(ended(err) || errors.Is(err, syscall.ECONNREFUSED) || errors.Is(err, syscall.ENOTCONN)):
					s.cut.Add(1)
					time.Sleep(5 * time.Millisecond)
				default:
					panic(fmt.Sprintf("over %s to %s (safe is %s): %v", via, address, safe, err))
				}
			}
			return nil
		}))
	}
	return s
}

func (s *soakClient) finish() (string, error) {
	// A client may have been started only just now.
	for end := time.Now().Add(testenv.Patience()); s.completed.Load() == 0 && time.Now().Before(end); {
		time.Sleep(10 * time.Millisecond)
	}
	s.stop()
	for _, w := range s.workers {
		<-w.Done()
	}
	if s.completed.Load() == 0 {
		return "", errors.New("no session was completed")
	}
	return fmt.Sprintf("%d sessions completed, %d cut short, %d moved down, %d MiB checked",
		s.completed.Load(), s.cut.Load(), s.movedDown.Load(), s.bytes.Load()>>20), nil
}

// session is one connection's life.
func (s *soakClient) session(random *rand.Rand, network, address string) error {
	c, err := testnet.DialTo(network, address)
	if err != nil {
		return err
	}
	defer c.Close()
	if err := c.SetDeadline(time.Now().Add(testenv.Patience())); err != nil {
		return err
	}
	size := func(bits int) int { return 1 + random.IntN(1<<random.IntN(testenv.Scale(bits, min(bits, 18))+1)) }
	exchange := func(n int) error {
		moved, onTCP := testnet.Moved(c), sdpnet.InfoOf(c).Paths.TCP.Sent
		err := testnet.RoundTrip(c, random.Uint32(), n)
		if moved && n < 1000 && sdpnet.InfoOf(c).Paths.TCP.Sent > onTCP {
			s.movedDown.Add(1)
		}
		if err == nil {
			s.bytes.Add(int64(n))
		}
		return err
	}
	switch random.IntN(6) {
	case 0: // chatter
		for n := size(9); n > 0 && err == nil; n-- {
			err = exchange(size(11))
		}
		return err
	case 1: // bulk in both directions
		return exchange(size(24))
	case 2: // pauses, now and then long enough for idle memory to be taken away
		for range 3 {
			if err := exchange(size(18)); err != nil {
				return err
			}
			time.Sleep(time.Duration(random.IntN(3)) * time.Millisecond)
			if random.IntN(2000) == 0 {
				time.Sleep(time.Duration(random.IntN(4000)) * time.Millisecond)
			}
		}
		return nil
	case 3: // the client walks away
		return errors.Join(new(testnet.Stream).Send(c, size(18), size(16)+100), c.SetLinger(random.IntN(2)-1))
	}
	return s.upload(c, testnet.Stream{ID: random.Uint32()}.Peek(size(19)), size(17)+100)
}

// upload sends everything and half-closes before it reads, and compares checksums.
func (s *soakClient) upload(c sdpnet.Conn, data []byte, piece int) error {
	want := sha256.Sum256(data)
	for p := range slices.Chunk(data, piece) {
		if _, err := c.Write(p); err != nil {
			return err
		}
	}
	if err := c.CloseWrite(); err != nil {
		return err
	}
	sum := sha256.New()
	n, err := c.WriteTo(sum)
	switch {
	case err != nil:
		return err
	case n < int64(len(data)):
		return io.EOF
	case !bytes.Equal(sum.Sum(nil), want[:]):
		return fmt.Errorf("%w: the checksum of %d bytes differs", testnet.ErrCorrupt, n)
	}
	s.bytes.Add(n)
	return nil
}
