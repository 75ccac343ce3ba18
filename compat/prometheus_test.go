//go:build linux

package compat_test

import (
	"bytes"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"testing"

	"github.com/prometheus/client_golang/prometheus/testutil/promlint"
	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet"
)

func TestPrometheusReadsSdpcatStats(t *testing.T) {
	sdpcat := filepath.Join(t.TempDir(), "sdpcat")
	out, err := exec.Command("go", "build", "-C", "..", "-o", sdpcat, "./cmd/sdpcat").CombinedOutput()
	require.NoError(t, err, "%s", out)

	// One connection has a cause to stay on TCP, and the other has bytes on shared memory.
	l, err := sdpnet.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer l.Close()
	for network, dial := range map[string]func(string, string) (net.Conn, error){"tcp": net.Dial, "shm": sdpnet.Dial} {
		client, err := dial(network, l.Addr().String())
		require.NoError(t, err)
		defer client.Close()
		server, err := l.Accept()
		require.NoError(t, err)
		defer server.Close()
		_, err = client.Write([]byte("hello"))
		require.NoError(t, err)
		_, err = io.ReadFull(server, make([]byte, 5))
		require.NoError(t, err)
	}

	// Another process has a name that must be escaped.
	const oddName = "a \"b\"\\\nc"
	odd := exec.CommandContext(t.Context(), sdpcat, "-lv", "127.0.0.1", "0")
	odd.Args[0] = oddName
	said, err := odd.StderrPipe()
	require.NoError(t, err)
	require.NoError(t, odd.Start())
	t.Cleanup(func() { _ = odd.Wait() })
	_, err = said.Read(make([]byte, 1)) // it listens
	require.NoError(t, err)

	text, err := exec.Command(sdpcat, "stats", "-here", "-prometheus").Output()
	require.NoError(t, err)
	problems, err := promlint.New(bytes.NewReader(text)).Lint()
	require.NoError(t, err)
	assert.Empty(t, problems)
	parser := expfmt.NewTextParser(model.LegacyValidation)
	families, err := parser.TextToMetricFamilies(bytes.NewReader(text))
	require.NoError(t, err)

	// samples returns a process's values, by one of their labels.
	samples := func(name string, pid int, by model.LabelName) map[string]uint64 {
		all, err := expfmt.ExtractSamples(&expfmt.DecodeOptions{}, families["sdpnet_"+name])
		require.NoError(t, err)
		values := map[string]uint64{}
		for _, s := range all {
			if string(s.Metric["pid"]) == strconv.Itoa(pid) {
				values[string(s.Metric[by])] = uint64(s.Value)
			}
		}
		return values
	}
	want := sdpnet.ReadStats()
	assert.NotZero(t, want.Paths.SHM.Sent)
	assert.Equal(t, map[string]uint64{"tcp": want.Paths.TCP.Sent, "shm": want.Paths.SHM.Sent, "rdma": want.Paths.RDMA.Sent},
		samples("sent_bytes_total", os.Getpid(), "path"))
	assert.Equal(t, want.StayedOnTCP.Map(), samples("stayed_on_tcp_total", os.Getpid(), "cause"))
	assert.Equal(t, map[string]uint64{oddName: 1}, samples("listeners", odd.Process.Pid, "command"))
	assert.Len(t, samples("build_info", odd.Process.Pid, "version"), 1)
}
