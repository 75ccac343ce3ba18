package stream

import (
	"io"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
)

// fullLender takes room bytes, and then fails with err.
type fullLender struct {
	Lender
	room  int
	err   error
	asked int // for room, when there was none
}

func (*fullLender) ZeroCopyForced() bool { return false }

func (l *fullLender) Fill(limit int, fill func([]byte) int) (int, error) {
	if l.room == 0 {
		l.asked++
		return 0, l.err
	}
	n := fill(make([]byte, min(limit, l.room)))
	l.room -= n
	return n, nil
}

func sourceOf(t *testing.T, text string) io.Reader {
	c := connect(t)
	t.Cleanup(func() { c[1].Close() })
	_, err := io.WriteString(c[0], text)
	require.NoError(t, err)
	require.NoError(t, c[0].Close())
	return c[1]
}

func TestFillFromReportsErrorsThatComeOnlyOnce(t *testing.T) {
	for _, once := range []error{syscall.ECONNRESET, syscall.ETIMEDOUT, syscall.ENETDOWN, syscall.EPROTO} {
		n, handled, err := FillFrom(&fullLender{room: 2, err: once}, sourceOf(t, "abcd"))
		require.ErrorIs(t, err, once)
		require.True(t, handled)
		require.EqualValues(t, 2, n)
	}
}

func TestFillFromNeedsNoRoomToSeeItsSourceEnd(t *testing.T) {
	l := &fullLender{room: 4, err: syscall.EPIPE}
	n, _, err := FillFrom(l, sourceOf(t, "abcd"))
	require.NoError(t, err)
	require.EqualValues(t, 4, n)
	require.Zero(t, l.asked)
}
