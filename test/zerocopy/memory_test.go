//go:build linux

package zerocopy

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"runtime/debug"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet"
	"github.com/sdpnet/sdpnet/internal/test/testenv"
	"github.com/sdpnet/sdpnet/internal/test/testnet"
)

const size = 256 << 10

// registrations counts those of one transfer that went uncopied.
func (p *pair) registrations(from, to []byte) uint64 {
	for range 20 {
		before := sdpnet.ReadStats().Registrations
		if p.move(scramble(from), to) >= len(from)-maxHead {
			return sdpnet.ReadStats().Registrations - before
		}
	}
	p.Fatal("copied every time")
	return 0
}

func TestRDMACachedBufferIsRegisteredOnce(t *testing.T) {
	inEveryMode(t, func(p *pair) {
		from, to := newBuffer(p.T, size), newBuffer(p.T, size)
		p.moveUncopied(scramble(from), to)
		var want uint64
		if !p.windows {
			want = 1 // the region that stands in for the window
		}
		require.Equal(p, want, p.registrations(from, to))

		// On Soft-RoCE, a window gets a cached region of just its bytes.
		from, to = from[1000:][:size/2], to[7:][:size/2]
		require.LessOrEqual(p, p.registrations(from, to), uint64(1))
		require.Equal(p, want, p.registrations(from, to))

		from, to = make([]byte, size), make([]byte, size)
		p.moveUncopied(from, to)
		require.EqualValues(p, 2, p.registrations(from, to), "the heap is never cached")
	})
}

func mapMemory(t *testing.T) []byte {
	b, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	require.NoError(t, err)
	t.Cleanup(func() { _ = unix.Munmap(b) })
	return b
}

// remap unmaps b and maps new pages there, in one step so that nobody else gets the address.
func remap(t *testing.T, b []byte) {
	_, err := unix.MmapPtr(-1, 0, unsafe.Pointer(&b[0]), uintptr(len(b)),
		unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_FIXED)
	require.NoError(t, err)
}

func TestRDMARemappedMemoryDeliversTheNewBytes(t *testing.T) {
	inEveryMode(t, func(p *pair) {
		from, to := mapMemory(p.T), mapMemory(p.T)
		for range 3 {
			p.moveUncopied(scramble(from), to)
			remap(p.T, from)
			remap(p.T, to)
		}
	})
}

func TestRDMANewBufferAtAFreedAddressDeliversTheNewBytes(t *testing.T) {
	inEveryMode(t, func(p *pair) {
		seen := map[*byte]bool{}
		for reused := false; !reused; {
			require.Less(p, len(seen), 100, "no address came back")
			b, err := sdpnet.NewBuffer(2 * size)
			require.NoError(p, err)
			mem := b.Bytes()
			p.moveUncopied(scramble(mem[:size]), mem[size:])
			reused, seen[&mem[0]] = seen[&mem[0]], true
			b.Free()
		}
	})
}

// The runtime gives freed pages back to the kernel, and uses their addresses again.
func TestRDMAScavengedHeapDeliversTheNewBytes(t *testing.T) {
	inEveryMode(t, func(p *pair) {
		for range 3 {
			p.moveUncopied(scramble(make([]byte, size)), make([]byte, size))
			debug.FreeOSMemory()
		}
	})
}

// onStack makes the caller's stack grow, and reports whether b has moved with it.
func onStack(b []byte) bool {
	var local byte
	at, stackAt := uintptr(unsafe.Pointer(&b[0])), uintptr(unsafe.Pointer(&local))
	for depth := 1; uintptr(unsafe.Pointer(&local)) == stackAt; depth *= 2 {
		useStack(depth)
	}
	return uintptr(unsafe.Pointer(&b[0])) != at
}

func useStack(depth int) byte {
	var frame [1 << 10]byte
	if depth > 0 {
		frame[depth%len(frame)] = useStack(depth - 1)
	}
	return frame[0]
}

// A stack moves when it grows, so a device must never be given one. Each array here
// would be on a stack, were it not for the call that it is passed to.
func TestRDMALocalArrays(t *testing.T) {
	const n = 64 << 10
	var kept [n]byte
	require.True(t, onStack(kept[:]), "an array that goes to no call is on the stack")
	inEveryMode(t, func(p *pair) {
		for range 20 {
			before := sdpnet.InfoOf(p.a).Counters.BytesNotCopied
			want := scramble(make([]byte, n))
			reading := testnet.Go(func() error {
				var to [n]byte
				_, err := io.ReadFull(p.b, to[:])
				assert.False(p, onStack(to[:]))
				assert.True(p, bytes.Equal(want, to[:]), "wrong bytes")
				return err
			})
			time.Sleep(time.Millisecond)
			from := [n]byte(want)
			_, err := p.a.Write(from[:])
			require.NoError(p, errors.Join(err, reading.Wait(p)))
			if sdpnet.InfoOf(p.a).Counters.BytesNotCopied > before {
				require.False(p, onStack(from[:]))
				return
			}
		}
		p.Fatal("copied every time")
	})
}

// Whether or not the kernel pins it, the bytes arrive.
func TestRDMAReadOnlyMemory(t *testing.T) {
	inEveryMode(t, func(p *pair) {
		from := scramble(mapMemory(p.T))
		require.NoError(p, unix.Mprotect(from, unix.PROT_READ))
		p.Log("not copied:", p.move(from, make([]byte, size)))
	})
}

func TestRDMANothingStaysPinned(t *testing.T) {
	inEveryMode(t, func(p *pair) {
		b, err := sdpnet.NewBuffer(size)
		require.NoError(p, err)
		p.moveUncopied(scramble(b.Bytes()), make([]byte, size))
		b.Free()
		kept := newBuffer(p.T, 2*size)
		p.moveUncopied(scramble(kept[:size]), kept[size:])
		p.a.Close()
		p.b.Close()
		testenv.Eventually(p, func() error {
			if n := sdpnet.ReadStats().PinnedBytes; n != 0 {
				return fmt.Errorf("%d bytes are pinned", n)
			}
			return nil
		})
	})
}
