package memlink

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/link"
)

func send(l link.Link, n int) {
	l.Reserve(n)
	l.Commit(n, false)
}

// The engine's tests rest on these checks, so each must be able to fail.
func TestFaultsAreReported(t *testing.T) {
	for want, misuse := range map[string]func(a, b link.Link){
		"credit overrun": func(a, _ link.Link) {
			for range link.MinBuffers + 1 {
				send(a, 16)
			}
		},
		"found a buffer of": func(a, _ link.Link) { send(a, link.MinRoom+1) },
		"not lent": func(a, _ link.Link) {
			b := a.Reserve(16)
			a.Commit(16, false)
			b[3] = 1
		},
		"of a reservation": func(a, _ link.Link) { a.Commit(16, false) },
		"released 1 of 0":  func(_, b link.Link) { b.Release(1) },
		"after Close": func(a, _ link.Link) {
			a.Close(link.Graceful)
			a.Flush()
		},
	} {
		p := New(Config{})
		require.NoError(t, p.Faults())
		misuse(p.End(0), p.End(1))
		require.ErrorContains(t, p.Faults(), want)
	}
}

func TestReleasedBufferIsPostedOnlyWithTheNextMessage(t *testing.T) {
	for _, answered := range []bool{false, true} {
		p := New(Config{})
		a, b := p.End(0), p.End(1)
		for range link.MinBuffers {
			send(a, 16)
		}
		m, err := b.Next()
		require.NoError(t, err)
		b.Release(1)
		require.EqualValues(t, poison, m[0])
		if answered {
			send(b, 16)
		}
		send(a, 16)
		require.Equal(t, answered, p.Faults() == nil)
	}
}
