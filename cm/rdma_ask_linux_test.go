package cm

import (
	"context"
	"net/netip"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/link/rdmacm"
)

const usualPatience = 300 * time.Millisecond

// A farHost replies to questions with reply, unless it is silent.
type farHost struct {
	questionTable
	isSilent atomic.Bool
	reply    error
	asked    atomic.Int32
}

func withFarHost(t *testing.T, f func(t *testing.T, h *farHost)) {
	synctest.Test(t, func(t *testing.T) {
		h := new(farHost)
		h.ask = func(ctx context.Context, _ netip.Addr, _ netip.AddrPort) error {
			h.asked.Add(1)
			if h.isSilent.Load() {
				<-ctx.Done()
				return rdmacm.ErrNoAnswer
			}
			return h.reply
		}
		f(t, h)
		time.Sleep(time.Minute) // for the questions that are on their way
	})
}

func (h *farHost) dial(port uint16, patience time.Duration) (waited time.Duration, err error) {
	start := time.Now()
	err = h.confirm(context.Background(), netip.Addr{}, netip.AddrPortFrom(netip.MustParseAddr("192.0.2.7"), port), patience)
	synctest.Wait()
	return time.Since(start), err
}

func TestOnlyTheFirstDialToASilentHostWaits(t *testing.T) {
	withFarHost(t, func(t *testing.T, h *farHost) {
		h.isSilent.Store(true)
		waited, _ := h.dial(1, usualPatience)
		require.Equal(t, usualPatience, waited)
		for i, seconds := range []time.Duration{5, 10, 20, 40, 80, 160, 300, 300} {
			for range 2 {
				time.Sleep(seconds*time.Second/2 + time.Millisecond)
				require.EqualValues(t, i+1, h.asked.Load())
				waited, err := h.dial(uint16(2+i), usualPatience)
				require.ErrorIs(t, err, unix.ETIMEDOUT)
				require.Zero(t, waited)
			}
		}
		h.isSilent.Store(false)
		time.Sleep(lastSilence + time.Second)
		_, _ = h.dial(1, usualPatience) // which asks in the background
		_, err := h.dial(99, usualPatience)
		require.NoError(t, err)
	})
}

func TestHastyDialSpeaksOnlyForItsLike(t *testing.T) {
	withFarHost(t, func(t *testing.T, h *farHost) {
		h.isSilent.Store(true)
		for port, c := range []struct{ patience, wait time.Duration }{
			{time.Millisecond, time.Millisecond}, {time.Millisecond, 0}, {usualPatience, usualPatience}, {time.Millisecond, 0}, {usualPatience, 0},
		} {
			waited, _ := h.dial(uint16(port), c.patience)
			require.Equal(t, c.wait, waited)
		}
	})
}

func TestRefusalsAreBelievedBriefly(t *testing.T) {
	for reply, want := range map[error]int{errNotOurs: refusalsPerSecond, unix.ENOMEM: 2 * refusalsPerSecond} {
		withFarHost(t, func(t *testing.T, h *farHost) {
			h.reply = reply
			for range 2 * refusalsPerSecond {
				_, err := h.dial(1, usualPatience)
				require.Error(t, err)
			}
			require.EqualValues(t, want, h.asked.Load())
			time.Sleep(time.Second)
			h.reply = nil
			_, err := h.dial(1, usualPatience)
			require.NoError(t, err)
		})
	}
}

func TestCacheIsBounded(t *testing.T) {
	var c cache[int, bool]
	for key := range 3 * maxCached {
		c.put(key, true, time.Hour)
		require.True(t, c.get(key))
		require.LessOrEqual(t, len(c.entries), maxCached)
	}
}
