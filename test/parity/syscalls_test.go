//go:build linux

package parity

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet"
	"github.com/sdpnet/sdpnet/internal/test/testenv"
	"github.com/sdpnet/sdpnet/internal/test/testnet"
)

// A door is one of the ways in which a program gets at a connection's descriptor.
type door func(raw syscall.RawConn, f func(fd int)) error

func inControl(raw syscall.RawConn, f func(fd int)) error {
	return raw.Control(func(fd uintptr) { f(int(fd)) })
}

func inRawRead(raw syscall.RawConn, f func(fd int)) error {
	return raw.Read(func(fd uintptr) bool { f(int(fd)); return true })
}

func inRawWrite(raw syscall.RawConn, f func(fd int)) error {
	return raw.Write(func(fd uintptr) bool { f(int(fd)); return true })
}

// A trial is one use of a's descriptor, with b as the peer. It notes all that it
// sees, and the notes must be the same as on TCP.
type trial struct {
	a, b  sdpnet.Conn
	door  door
	dir   string
	notes []string
}

func (r *trial) note(what ...any) {
	r.notes = append(r.notes, strings.TrimSpace(fmt.Sprintln(what...)))
}

// with runs f on a's descriptor.
func (r *trial) with(f func(fd int)) { r.through(r.door, r.a, f) }

func (r *trial) through(d door, c sdpnet.Conn, f func(fd int)) {
	raw, err := c.(syscall.Conn).SyscallConn()
	if err == nil {
		err = d(raw, f)
	}
	if err != nil {
		r.note("no descriptor:", describe(err, c))
	}
}

// until enters the door again and again, until f is content.
func (r *trial) until(what string, f func(fd int) bool) {
	done := false
	for giveUp := time.Now().Add(testenv.Patience() / 6); !done && time.Now().Before(giveUp); time.Sleep(time.Millisecond) {
		r.with(func(fd int) { done = f(fd) })
	}
	r.note(what, done)
}

// pending has b send text, and waits until a's descriptor counts it.
func (r *trial) pending(text string) {
	r.write(r.b, text)
	r.until("FIONREAD", func(fd int) bool { n, _ := unix.IoctlGetInt(fd, unix.SIOCINQ); return n == len(text) })
}

func (r *trial) write(c net.Conn, text string) {
	_, err := io.WriteString(c, text)
	r.note("Write", describe(err, c))
}

func (r *trial) read(c net.Conn, n int) {
	got := make([]byte, n)
	n, err := io.ReadFull(c, got)
	r.note("Read", string(got[:n]), describe(err, c))
}

func (r *trial) receive(n, flags int) {
	r.with(func(fd int) {
		got := make([]byte, n)
		n, _, err := unix.Recvfrom(fd, got, flags)
		r.note("recv", string(got[:max(n, 0)]), err)
	})
}

func (r *trial) set(level, option, value int) {
	r.through(inControl, r.a, func(fd int) { r.note("setsockopt", unix.SetsockoptInt(fd, level, option, value)) })
}

// await notes which of events the descriptor shows, once it shows any.
func (r *trial) await(events int16) {
	var seen int16
	r.until("poll", func(fd int) bool { seen = poll(fd, events, 0); return seen != 0 })
	r.note("events", seen)
}

// goesOn checks that the stream is whole, in both directions and to its end.
func (r *trial) goesOn() {
	for range 3 {
		r.write(r.a, "ping")
		r.read(r.b, 4)
		r.write(r.b, "pong")
		r.read(r.a, 4)
	}
	r.note("Close", r.b.Close())
	r.read(r.a, 1)
}

// sandwich puts the bytes that f sends, which are "two ", between those of two Writes.
func (r *trial) sandwich(f func(fd int) (int, error)) {
	r.write(r.a, "one ")
	r.with(func(fd int) { r.note(f(fd)) })
	r.write(r.a, "three")
	r.read(r.b, len("one two three"))
	r.goesOn()
}

// duplicate returns a connection on a copy of a's descriptor.
func (r *trial) duplicate() net.Conn {
	var file *os.File
	r.with(func(fd int) {
		file = os.NewFile(uintptr(must(unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0))), "copy")
	})
	defer file.Close()
	return must(net.FileConn(file))
}

// urgent has b send one urgent byte amid ordinary ones.
func (r *trial) urgent() {
	r.write(r.b, "ab")
	r.through(inControl, r.b, func(fd int) { r.note("send", unix.Sendto(fd, []byte("!"), unix.MSG_OOB, nil)) })
	r.write(r.b, "cd")
}

// must is for calls that do not involve the connection.
func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func poll(fd int, events int16, wait time.Duration) int16 {
	fds := []unix.PollFd{{Fd: int32(fd), Events: events}}
	for {
		if _, err := unix.Poll(fds, int(wait.Milliseconds())); !errors.Is(err, unix.EINTR) {
			return fds[0].Revents
		}
	}
}

func withPipe(f func(r, w *os.File)) {
	r, w, err := os.Pipe()
	defer must(r, err).Close()
	defer w.Close()
	f(r, w)
}

// TestOracleOfSystemCalls tries what tcp(7), socket(7), send(2), recv(2) and
// shutdown(2) offer, on TCP and on a stream at each stage of its life.
func TestOracleOfSystemCalls(t *testing.T) {
	doors := []struct {
		name   string
		door   door
		trials []map[string]func(*trial)
	}{
		{"Control", inControl, []map[string]func(*trial){readingTrials, nestedTrials, controlTrials, writingTrials}},
		{"RawConn.Read", inRawRead, []map[string]func(*trial){readingTrials, nestedTrials}},
		{"RawConn.Write", inRawWrite, []map[string]func(*trial){writingTrials, nestedTrials}},
	}
	testenv.AnchoredTransports(t, func(t *testing.T, network string) {
		reference := testnet.Listen(t, "tcp")
		onStages(t, network, func(t *testing.T, connect func(*testing.T) (a, b sdpnet.Conn)) {
			for _, d := range doors {
				for _, trials := range d.trials {
					for name, try := range trials {
						t.Run(d.name+" "+name, func(t *testing.T) {
							notes := func(a, b sdpnet.Conn) []string {
								r := &trial{a: a, b: b, door: d.door, dir: t.TempDir()}
								require.NoError(t, testnet.Do(t, func() error { try(r); return nil }))
								return r.notes
							}
							want := notes(testnet.PairOn(t, "tcp", reference))
							require.NotContains(t, strings.Join(want, "\n"), "false", "a wait ran out on TCP")
							for range testenv.Scale(2, 1) { // each end in turn, or either
								a, b := connect(t)
								require.Equal(t, want, notes(a, b))
							}
						})
					}
				}
			}
		})
	})
}

// onStages runs f for streams that have yet to move, for those that have, and for
// those that keep changing their paths. Each call of connect swaps the two ends.
func onStages(t *testing.T, network string, f func(t *testing.T, connect func(*testing.T) (a, b sdpnet.Conn))) {
	stages := [][2]string{{"moved", testenv.Eager}, {"fresh", testenv.Ordinary}, {"pairing", testenv.Eager}, {"moving", testenv.Random}}
	if !testenv.Anchored(network) {
		stages = stages[1:2]
	} else if testenv.Slow() && !testenv.Long() {
		stages = stages[:2]
	}
	for _, stage := range stages {
		name, policy := stage[0], stage[1]
		t.Run(name, func(t *testing.T) {
			if policy == testenv.Random {
				testenv.NeedRandomMoves(t)
			}
			defer testenv.SetMoves(policy)()
			l, swap := testnet.Listen(t, network), false
			f(t, func(t *testing.T) (a, b sdpnet.Conn) {
				a, b = testnet.Dial(t, network, l.Addr().String()), testnet.Accept(t, l)
				if name == "moved" || name == "moving" {
					testnet.MoveUp(t, a, b)
				}
				if swap = !swap; swap {
					return b, a
				}
				return a, b
			})
		})
	}
}
