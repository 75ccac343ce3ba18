//go:build linux

package rxe

import (
	"encoding/binary"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/test/testenv"
)

// capture is the traffic between the guests since some moment.
type capture struct {
	t     *testing.T
	start int64
}

func linkFile() string { return filepath.Join(pair.dir, "out", "link.pcap") }

// startCapture marks the moment. The guests must have been booted.
func startCapture(t *testing.T) capture {
	info, err := os.Stat(linkFile())
	require.NoError(t, err)
	return capture{t, info.Size()}
}

// save writes the whole packets that have come since, and returns the path.
func (c capture) save() string {
	const fileHeader, recordHeader = 24, 16
	all, err := os.ReadFile(linkFile())
	require.NoError(c.t, err)
	from, to := fileHeader, fileHeader
	for to+recordHeader <= len(all) {
		next := to + recordHeader + int(binary.NativeEndian.Uint32(all[to+8:]))
		if next > len(all) {
			break
		}
		if to = next; int64(to) <= c.start {
			from = to
		}
	}
	path := filepath.Join(c.t.TempDir(), "link.pcap")
	require.NoError(c.t, os.WriteFile(path, append(all[:fileHeader:fileHeader], all[from:to]...), 0o600))
	return path
}

// packet holds tshark's fields, by name.
type packet map[string]string

func (p packet) number(t *testing.T, field string) int {
	t.Helper()
	n, err := strconv.ParseInt(p[field], 0, 64)
	require.NoError(t, err, "%s in %v", field, p)
	return int(n)
}

// packets has tshark, with its SDP dissector on, read the fields of the packets
// that match a display filter.
func (c capture) packets(filter string, fields ...string) []packet {
	c.t.Helper()
	args := []string{"-n", "-r", c.save(), "-d", "infiniband,infiniband_sdp", "-Y", filter,
		"-o", "infiniband.try_heuristic_first:false", // or RPC over RDMA claims some messages
		"-T", "fields", "-E", "occurrence=f"}
	for _, f := range fields {
		args = append(args, "-e", f)
	}
	var stderr strings.Builder
	cmd := exec.Command(testenv.Program(c.t, "tshark"), args...)
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	require.NoError(c.t, err, stderr.String())
	var packets []packet
	for line := range strings.Lines(string(out)) {
		p := packet{}
		for i, value := range strings.Split(strings.TrimSuffix(line, "\n"), "\t") {
			p[fields[i]] = value
		}
		packets = append(packets, p)
	}
	return packets
}
