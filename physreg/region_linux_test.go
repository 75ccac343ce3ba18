package physreg

import (
	"context"
	"fmt"
	"net/netip"
	"os"
	"regexp"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/test/testenv"
	"github.com/sdpnet/sdpnet/internal/verbs"
)

// regionDomain returns a domain on a real device. It must close cleanly, and
// leave nothing pinned by our count or by the kernel's.
func regionDomain(t *testing.T) *Domain {
	host := netip.MustParseAddr(testenv.Host(t, "rdma"))
	require.NoError(t, verbs.Load())
	channel, _, err := verbs.CreateEventChannel()
	require.NoError(t, err)
	t.Cleanup(channel.Destroy)
	id, err := channel.CreateID(verbs.SpaceTCP)
	require.NoError(t, err)
	t.Cleanup(func() { _ = id.Destroy() })
	require.NoError(t, id.Bind(netip.AddrPortFrom(host, 0)))
	d, err := NewDomain(id.Route().Context)
	require.NoError(t, err)
	before := kernelPinned(t)
	t.Cleanup(func() {
		require.NoError(t, d.Close())
		require.Zero(t, pinnedNow())
		require.Zero(t, transientBytes.Load())
		require.Equal(t, before, kernelPinned(t))
	})
	return d
}

func kernelPinned(t *testing.T) string {
	status, err := os.ReadFile("/proc/self/status")
	require.NoError(t, err)
	line := regexp.MustCompile(`VmPin:.*`).Find(status)
	require.NotEmpty(t, line)
	return string(line)
}

func pinnedNow() int64 {
	n, _ := Totals()
	return n
}

func buffer(t *testing.T, size int) *Buffer {
	b, err := NewBuffer(size)
	require.NoError(t, err)
	t.Cleanup(b.Free)
	return b
}

// cost registers b for a moment, and returns how many registrations that took.
func cost(t *testing.T, d *Domain, b []byte) uint64 {
	_, before := Totals()
	r, err := d.Register(t.Context(), b, verbs.LocalWrite)
	require.NoError(t, err)
	r.ReleaseNow()
	_, after := Totals()
	return after - before
}

func limitCache(t *testing.T, entries int, bytes int64) {
	oldEntries, oldBytes := cache.maxEntries, cache.maxBytes
	cache.maxEntries, cache.maxBytes = entries, bytes
	t.Cleanup(func() { cache.maxEntries, cache.maxBytes = oldEntries, oldBytes })
}

func TestOwned(t *testing.T) {
	a, b := buffer(t, 10_000), buffer(t, 4096)
	for _, mem := range [][]byte{a.Bytes(), a.Bytes()[1:], a.Bytes()[9999:], b.Bytes()[:1]} {
		require.Equal(t, verbs.Built, Owned(mem))
	}
	require.False(t, Owned(make([]byte, 1<<20)))

	freed, err := NewBuffer(4096)
	require.NoError(t, err)
	mem := freed.Bytes()
	freed.Free()
	require.False(t, Owned(mem))
}

func TestRDMACacheDropsTheLeastRecentlyUsed(t *testing.T) {
	const size = 64 << 10
	for name, limit := range map[string][2]int{"entries": {2, 1 << 30}, "bytes": {100, 2*size + 1}} {
		t.Run(name, func(t *testing.T) {
			limitCache(t, limit[0], int64(limit[1]))
			d := regionDomain(t)
			a, b, c := buffer(t, size).Bytes(), buffer(t, size).Bytes(), buffer(t, size).Bytes()
			var costs []uint64
			for _, mem := range [][]byte{a, b, a[100:], c, a, c, b} {
				costs = append(costs, cost(t, d, mem))
				require.LessOrEqual(t, pinnedNow(), int64(2*size))
			}
			require.Equal(t, []uint64{1, 1, 0, 1, 0, 0, 1}, costs)
		})
	}
}

func TestRDMACacheKeepsWhatIsInUse(t *testing.T) {
	limitCache(t, 1, 1<<30)
	d := regionDomain(t)
	a, b := buffer(t, 8192).Bytes(), buffer(t, 8192).Bytes()
	r, err := d.Register(t.Context(), a, verbs.LocalWrite)
	require.NoError(t, err)
	require.EqualValues(t, 1, cost(t, d, b))
	require.EqualValues(t, 1, cost(t, d, b), "what does not fit is registered each time")
	r.Release()
	require.Zero(t, cost(t, d, a))
}

func TestRDMABufferLargerThanTheCacheIsCachedInParts(t *testing.T) {
	const part = 64 << 10
	limitCache(t, 100, 2*part)
	d := regionDomain(t)
	mem := buffer(t, 3*part).Bytes()
	var costs []uint64
	for _, i := range []int{0, 1, 0, 2, 0, 1} {
		costs = append(costs, cost(t, d, mem[i*part:][:part]))
		require.LessOrEqual(t, pinnedNow(), int64(2*part))
	}
	require.Equal(t, []uint64{1, 1, 0, 1, 0, 1}, costs)
}

func TestRDMARemoteAccessIsNeverCached(t *testing.T) {
	d := regionDomain(t)
	r, err := d.Register(t.Context(), buffer(t, 1<<20).Bytes()[:4096], verbs.RemoteRead)
	require.NoError(t, err)
	require.EqualValues(t, max(4096, os.Getpagesize()), pinnedNow())
	r.Release()
	require.Zero(t, pinnedNow())
}

func TestRDMAFreeUnpins(t *testing.T) {
	d := regionDomain(t)
	b, err := NewBuffer(8192)
	require.NoError(t, err)
	cost(t, d, b.Bytes())
	require.Positive(t, pinnedNow())
	b.Free()
	require.Zero(t, pinnedNow())
}

func TestRDMACancelledRegistration(t *testing.T) {
	size := int(min(64<<20, Limit()/8))
	for _, kind := range []string{"heap", "buffer"} {
		t.Run(kind, func(t *testing.T) {
			d := regionDomain(t)
			bystander, err := d.Register(t.Context(), make([]byte, 4096), verbs.LocalWrite)
			require.NoError(t, err)
			defer bystander.Release()

			// Cancel ever sooner, until the registration has been caught under way.
			for delay, tries := 20*time.Millisecond, 0; ; delay, tries = delay*3/4, tries+1 {
				require.Less(t, tries, 60, "no registration was cancelled")
				mem, free := []byte(nil), func() {}
				if kind == "heap" {
					mem = make([]byte, size)
				} else {
					b, err := NewBuffer(size)
					require.NoError(t, err)
					mem, free = b.Bytes(), b.Free
				}
				ctx, cancel := context.WithTimeout(t.Context(), delay)
				early := ctx.Err() != nil
				r, err := d.Register(ctx, mem, verbs.LocalWrite)
				cancel()
				if err == nil {
					r.ReleaseNow()
				}
				free()
				if err != nil && !early {
					require.ErrorIs(t, err, context.DeadlineExceeded)
					break
				}
			}
			testenv.Eventually(t, func() error {
				if n := pinnedNow(); n > int64(2*os.Getpagesize()) {
					return fmt.Errorf("%d bytes are pinned", n)
				}
				return nil
			})
			require.EqualValues(t, 1, cost(t, d, make([]byte, 4096)), "the domain still works")
		})
	}
}

func TestRDMACacheUnderContention(t *testing.T) {
	limitCache(t, 2, 1<<30)
	d := regionDomain(t)
	shared := []*Buffer{buffer(t, 8192), buffer(t, 8192), buffer(t, 1<<20)}
	var wg sync.WaitGroup
	for worker := range 4 {
		wg.Go(func() {
			for i := range 50 {
				own, err := NewBuffer(8192)
				if !assert.NoError(t, err) {
					return
				}
				for _, b := range []*Buffer{shared[(worker+i)%3], own} {
					if r, err := d.Register(t.Context(), b.Bytes()[:4096], verbs.LocalWrite); assert.NoError(t, err) {
						r.Release()
					}
				}
				own.Free()
			}
		})
	}
	wg.Wait()
}
