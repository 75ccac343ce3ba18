package sdp

import (
	"io"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/link"
	"github.com/sdpnet/sdpnet/internal/test/memlink"
)

// slowLink is a remote link on which each send takes a while.
type slowLink struct {
	link.Link
	link.Remote
}

func (l slowLink) Commit(n int, more bool) {
	for start := time.Now(); time.Since(start) < 2*maxSendTime; {
	}
	l.Link.Commit(n, more)
}

func slowPair(t *testing.T) (a, b *Conn) {
	pair, cfg := memlink.New(memlink.Config{Remote: true, Buffers: 64, RecvSize: 4096}), &config.Config{}
	la, lb := slowLink{pair.End(0), pair.End(0).(link.Remote)}, pair.End(1)
	ha, hb := NewHello(la, cfg), NewHello(lb, cfg)
	a, b = Open(la, ha, hb, cfg), Open(lb, hb, ha, cfg)
	t.Cleanup(func() {
		a.Abort()
		b.Abort()
	})
	return a, b
}

func TestStreamOfSmallWritesIsGathered(t *testing.T) {
	const size, writes = 64, 20_000
	a, b := slowPair(t)
	go func() {
		for at := 0; at < size*writes; at += size {
			_, _ = a.Write(stream[at : at+size]) // an error shows at the reader
		}
	}()
	got := make([]byte, size*writes)
	require.NoError(t, b.SetDeadline(time.Now().Add(time.Minute)))
	_, err := io.ReadFull(b, got) // the last writes must come with no further call
	require.NoError(t, err)
	require.True(t, string(got) == string(stream[:len(got)]))
	require.Less(t, a.Counters().MessagesSent, uint64(writes/4))
}

func TestBurstsAndQuestionsLeaveAtOnce(t *testing.T) {
	a, b := slowPair(t)
	buf := make([]byte, streamAfter+4)
	for range 50 {
		for range buf {
			before := a.Counters().MessagesSent
			_, err := a.Write([]byte{1})
			require.NoError(t, err)
			require.Greater(t, a.Counters().MessagesSent, before)
		}
		_, err := io.ReadFull(b, buf)
		require.NoError(t, err)
		_, err = b.Write(buf[:1])
		require.NoError(t, err)
		_, err = a.Read(buf)
		require.NoError(t, err)
	}
}
