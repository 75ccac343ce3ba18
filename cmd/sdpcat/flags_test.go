package main

import (
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestFlagsGoAnywhere(t *testing.T) {
	for _, line := range []string{
		"-l -v -w 1.5 -net shm host 80",
		"host 80 -l -v -w 1500ms --net=shm",
		"-lv host -w1.5 80 -net shm",
		"-net shm -vlw 1.5 host 80",
		"-lvw=1.5 -net=shm -- host 80",
	} {
		fs := newFlagSet("")
		l, v, w, n := fs.Bool("l", false, ""), fs.Bool("v", false, ""), fs.seconds("w", 0, ""), fs.network("net", "")
		operands, err := fs.parse(strings.Fields(line))
		require.NoError(t, err, line)
		assert.Equal(t, []any{[]string{"host", "80"}, true, true, 1500 * time.Millisecond, network("shm")},
			[]any{operands, *l, *v, *w, *n}, line)
	}
}

func TestAddress(t *testing.T) {
	for _, c := range []struct {
		operands        string
		dialing, listen string // empty for bad usage
	}{
		{"db 80", "db:80", "db:80"},
		{"db:80", "db:80", "db:80"},
		{"db http", "db:80", "db:80"},
		{"::1 80", "[::1]:80", "[::1]:80"},
		{"[::1] 80", "[::1]:80", "[::1]:80"},
		{"[::1]:80", "[::1]:80", "[::1]:80"},
		{"80", "", ":80"},
		{"db 0", "", "db:0"},
		{"db 65536", "", ""},
		{"db:", "", ""},
		{"::1", "", ""},
		{"db 80 81", "", ""},
		{"", "", ""},
	} {
		for listening, want := range map[bool]string{false: c.dialing, true: c.listen} {
			got, err := network("tcp").address(strings.Fields(c.operands), listening)
			assert.Equal(t, want, got, c.operands)
			if want == "" {
				assert.ErrorAs(t, err, new(usageError), c.operands)
			}
		}
	}
}
