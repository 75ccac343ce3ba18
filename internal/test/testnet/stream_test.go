package testnet

import (
	"bytes"
	"io"
	"slices"
	"testing"
	"testing/iotest"

	"github.com/stretchr/testify/require"
)

// The other tests are only as good as this check.
func TestStreamFindsDamage(t *testing.T) {
	good := Stream{ID: 7}.Peek(2 * period)
	flipped := slices.Clone(good)
	flipped[period+1] ^= 1
	for name, r := range map[string]io.Reader{
		"flipped bit":     bytes.NewReader(flipped),
		"lost block":      bytes.NewReader(slices.Concat(good[:4096], good[8192:])),
		"repeated block":  bytes.NewReader(slices.Concat(good[:8192], good[4096:])),
		"another stream":  bytes.NewReader(Stream{ID: 8}.Peek(100)),
		"data with error": iotest.DataErrReader(bytes.NewReader(good)),
	} {
		require.ErrorIs(t, (&Stream{ID: 7}).Drain(r), ErrCorrupt, name)
	}
	s := Stream{ID: 7}
	require.Equal(t, io.EOF, s.Drain(bytes.NewReader(good)))
	require.EqualValues(t, len(good), s.Offset)
}
