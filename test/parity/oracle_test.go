//go:build linux

package parity

import (
	"errors"
	"fmt"
	"net"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet"
	"github.com/sdpnet/sdpnet/internal/test/testenv"
	"github.com/sdpnet/sdpnet/internal/test/testnet"
)

// An end is one side of a connection under a script, with its place in the
// two streams.
type end struct {
	sdpnet.Conn
	out, in testnet.Stream
	peer    *end
}

// A step acts on one end, and reports what it saw. It leaves out of the report
// what TCP leaves to timing.
type step struct {
	name string
	end  int
	run  func(e *end) string
}

// broken starts the report of a step that saw something no stream may do.
const broken = "BROKEN: "

func (e *end) report(n int64, err error) string {
	if errors.Is(err, testnet.ErrCorrupt) {
		return broken + err.Error()
	}
	return fmt.Sprint(n, " ", describe(err, e))
}

// TestOracle runs random scripts on TCP and on each transport. Every step must
// report the same on both.
func TestOracle(t *testing.T) {
	testenv.AllTransports(t, func(t *testing.T, network string) {
		scripts := testenv.Scale(100, 12)
		if testenv.Long() {
			scripts *= 50
		}
		if testenv.Anchored(network) {
			t.Run("moving at random", func(t *testing.T) {
				testenv.NeedRandomMoves(t)
				defer testenv.SetMoves(testenv.Random)()
				runOracle(t, network, sdpnet.Options{}, scripts, false)
			})
		}
		if network != "rdma" {
			runOracle(t, network, sdpnet.Options{}, scripts, false)
			return
		}
		// With a threshold, auto uses zero copy on Soft-RoCE too.
		for _, mode := range []string{"auto", "read", "write", "off"} {
			t.Run("zero copy "+mode, func(t *testing.T) {
				t.Setenv("SDPNET_ZEROCOPY", mode)
				uncopied := runOracle(t, network, sdpnet.Options{ZeroCopyThreshold: 8 << 10}, scripts, mode != "off")
				t.Log("bytes not copied:", uncopied)
				require.False(t, mode == "off" && uncopied > 0)
			})
		}
		t.Run("default", func(t *testing.T) { runOracle(t, network, sdpnet.Options{}, scripts, false) })
		t.Run("shared queue", func(t *testing.T) { runOracle(t, network, sdpnet.Options{SharedReceiveQueue: true}, scripts, false) })
	})
}

// runOracle returns how many bytes went uncopied. Not every script has a large
// write that meets a Read, so with zeroCopy set it goes on until some have had one.
func runOracle(t *testing.T, network string, options sdpnet.Options, scripts int, zeroCopy bool) uint64 {
	first, replay := testenv.Seed(t)
	if replay {
		scripts, zeroCopy = 1, false
	}
	reference := testnet.Listen(t, "tcp")
	dialTCP := func() (net.Conn, error) { return net.Dial("tcp", reference.Addr().String()) }
	subject, dial := net.Listener(reference), dialTCP
	if network != "tcp" {
		var err error
		name, usual := testnet.Ours(network)
		options.Transports = usual.Transports
		subject, err = (&sdpnet.ListenConfig{Options: options}).Listen(t.Context(), name, testnet.AnyPort(t, network))
		require.NoError(t, err)
		defer subject.Close()
		dialer := sdpnet.Dialer{Options: options, Timeout: testenv.Patience()}
		dial = func() (net.Conn, error) { return dialer.Dial(name, subject.Addr().String()) }
	}
	uncopied := func() uint64 { return sdpnet.ReadStats().Counters.BytesNotCopied }
	start := uncopied()
	for i, hits := 0, 0; i < scripts || zeroCopy && hits < scripts/2; i++ {
		require.Less(t, i, 20*scripts, "only %d scripts used zero copy", hits)
		seed, before := first+uint64(i), uncopied()
		script := compose(seed, network == "tcp" || testenv.Anchored(network))
		want := perform(t, seed, script, reference, dialTCP, nil)
		perform(t, seed, script, subject, dial, want)
		if uncopied() > before {
			hits++
		}
	}
	return uncopied() - start
}

// perform runs script on a new connection and returns its reports. It fails
// the test at the first one that is not in want, unless want is nil.
func perform(t *testing.T, seed uint64, script []step, l net.Listener, dial func() (net.Conn, error), want []string) []string {
	t.Helper()
	dialed, err := dial()
	require.NoError(t, err)
	defer dialed.Close()
	ends := [2]*end{{Conn: dialed.(sdpnet.Conn)}, {Conn: testnet.Accept(t, l)}}
	defer ends[1].Close()
	// An anchored stream starts half of the scripts on its link, and moves during the rest.
	if info := sdpnet.InfoOf(dialed); info.Sending != info.Transport && seed%2 == 0 {
		testnet.MoveUp(t, dialed, ends[1].Conn)
	}
	for i, e := range ends {
		e.peer, e.out.ID, e.in.ID = ends[1-i], uint32(seed)+uint32(i), uint32(seed)+uint32(1-i)
	}

	reports := make([]string, len(script))
	var done atomic.Int64
	defer func() {
		if !t.Failed() {
			return
		}
		var log strings.Builder
		n := int(done.Load())
		for i, s := range script[:min(n+1, len(script))] {
			fmt.Fprintf(&log, "%3d %c.%s", i, "AB"[s.end], s.name)
			if i < n {
				fmt.Fprintf(&log, " = %s\n", reports[i])
			}
		}
		t.Logf("replay with SDPNET_TEST_SEED=%d; on %v the script was:\n%s", seed, sdpnet.TransportOf(dialed), &log)
	}()
	require.NoError(t, testnet.Do(t, func() error {
		for i, s := range script {
			got := s.run(ends[s.end])
			if strings.Contains(got, broken) {
				return fmt.Errorf("step %d: %s", i, got)
			}
			if want != nil && got != want[i] {
				return fmt.Errorf("step %d:\n got %s\n TCP %s", i, got, want[i])
			}
			reports[i] = got
			done.Add(1)
		}
		return nil
	}))
	return reports
}
