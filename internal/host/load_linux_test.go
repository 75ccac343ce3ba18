package host

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestRunnable(t *testing.T) {
	require.Equal(t, 1873, runnable([]byte("192.67 88.06 36.52 1873/9120 4711\n")))
	require.Zero(t, runnable(nil))
}
