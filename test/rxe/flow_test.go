//go:build linux

package rxe

import (
	"errors"
	"fmt"
	"io"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet"
	"github.com/sdpnet/sdpnet/internal/test/testenv"
	"github.com/sdpnet/sdpnet/internal/test/testnet"
)

func init() { roles["flow"], roles["leave"], roles["outlive"] = flow, leave, outlive }

// flow keeps checked bytes on their way to an echo server and back, and says each
// time that they have come by another path. When prompted, it ends its stream and
// checks that every byte has come back.
func flow(args []string) error {
	const chunk = 24 << 10
	s := parse(args)
	c, err := s.dial()
	if err != nil {
		return err
	}
	var out, in testnet.Stream
	window := make(chan struct{}, 4)
	sending := testnet.Go(func() error {
		for {
			select {
			case <-s.prompts:
				return c.(sdpnet.Conn).CloseWrite()
			case window <- struct{}{}:
			}
			if err := out.Send(c, chunk, chunk); err != nil {
				return err
			}
		}
	})
	var path, why string
	var paths sdpnet.Paths
	var longest time.Duration
	for last := time.Now(); ; last = time.Now() {
		if err = in.Receive(c, chunk, chunk); err != nil {
			break
		}
		longest = max(longest, time.Since(last))
		info, now := sdpnet.InfoOf(c), path
		switch {
		case info.Paths.TCP.Received == paths.TCP.Received && info.Sending == sdpnet.RDMA:
			now = strings.TrimSpace("rdma " + info.Adapter)
		case info.Paths.RDMA.Received == paths.RDMA.Received && info.Sending == sdpnet.TCP:
			now = "tcp"
		}
		if paths = info.Paths; now != path {
			path = now
			testenv.Say("path:", path)
		}
		if w := passedOver(c); w != why && w != "" {
			why = w
			testenv.Say("why", why)
		}
		time.Sleep(20 * time.Millisecond)
		<-window
	}
	if !errors.Is(err, io.EOF) {
		return err
	}
	if err := sending.Err(); err != nil || in.Offset != out.Offset {
		return errors.Join(err, fmt.Errorf("sent %d bytes, and got %d back", out.Offset, in.Offset))
	}
	moves := sdpnet.InfoOf(c).Moves
	for _, m := range moves {
		testenv.Say("moved to", m.To, "at", m.Time.Format("04:05.0"), "because", m.Cause)
	}
	testenv.Say("finished", len(moves), "moves,", in.Offset, "bytes, longest pause", longest)
	return c.Close()
}

// A flowing is a run of the role flow.
type flowing struct{ *job }

func startFlow(t *testing.T, g *guest, prefix, host, port string, flags ...string) flowing {
	return flowing{g.start(t, "exec %s peer flow %s %s %s:%s", prefix, patient, strings.Join(flags, " "), host, port)}
}

// reaches waits until bytes come by a path that they did not just come by.
func (f flowing) reaches(path string) {
	f.t.Helper()
	f.expect("path: " + path)
}

// finish checks that no byte was lost and no call failed, and counts the moves.
func (f flowing) finish() (moves int) {
	f.t.Helper()
	f.signal("USR1")
	_, err := fmt.Sscan(f.expect("finished"), &moves)
	require.NoError(f.t, err)
	f.t.Logf("emulated:\n%s", f.succeeds())
	return moves
}

// leave echoes one connection up to a byte that is not zero, and then exits at once.
func leave(args []string) error {
	s := parse(args)
	l, err := sdpnet.Listen(s.network, s.address)
	if err != nil {
		return err
	}
	testenv.Say("listening on", l.Addr())
	c, err := l.Accept()
	for b, n := make([]byte, 4096), 0; err == nil && (n == 0 || b[n-1] == 0); {
		if n, err = c.Read(b); err == nil {
			_, err = c.Write(b[:n])
		}
	}
	return err
}

// outlive is the other end of leave.
func outlive(args []string) error {
	c, err := parse(args).dial()
	if err != nil {
		return err
	}
	if err := moveUp(c); err != nil {
		return err
	}
	if _, err := io.WriteString(c, "farewell"); err != nil {
		return err
	}
	got, err := io.ReadAll(c)
	testenv.Say("read", string(got), err)
	return nil
}
