package main

import (
	"bytes"
	"flag"
	"os"
	"path/filepath"
	"strconv"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// TestSmoke measures a row of most workloads in all three ways, and puts the results into a page.
func TestSmoke(t *testing.T) {
	t.Chdir("..")
	dir := t.TempDir()
	for name, value := range map[string]string{
		"run": `^(PingPong/conns=1|Writes/size=64K|HTTP/conns=1|GRPC/callers=1|Length/kB=60|NewProcess/trips=10|Paced)$`,
		"bin": dir, "rounds": "1", "time": "20ms", "ways": "net,lib,sdpgo", "slow": "10", "port": strconv.Itoa(10000 + os.Getpid()%16*1000),
	} {
		require.NoError(t, flag.Set(name, value))
	}
	var out bytes.Buffer
	require.NoError(t, do("build", &out))
	require.NoError(t, do("run", &out))

	page := filepath.Join(dir, "page.md")
	require.NoError(t, os.WriteFile(filepath.Join(dir, "run.txt"), out.Bytes(), 0o666))
	require.NoError(t, os.WriteFile(page, []byte("<!-- bench: speed -->\nold\n<!-- end -->\n<!-- bench: rdma -->\nkept\n<!-- end -->\n"), 0o666))
	require.NoError(t, writeDocs(dir, dir))
	text, err := os.ReadFile(page)
	require.NoError(t, err)
	assert.Regexp(t, `\| gRPC, 1 caller \| TCP, .*s \| .*x.* \| .*x.* \| 2.3x \| \d+%`, string(text))
	assert.NotContains(t, string(text), "old")
	assert.Contains(t, string(text), "kept")
	assert.FileExists(t, filepath.Join(dir, "performance-lengths.svg"))
}

func TestAGainPairsRoundsAndMeetsItsTarget(t *testing.T) {
	r, err := readResults(bytes.NewBufferString(`
BenchmarkWork/way=net 1 100 ns/op
BenchmarkWork/way=lib 1 50 ns/op 99 fast-%
BenchmarkWork/way=sdpgo 1 100 ns/op 0 fast-%
BenchmarkWork/way=net 1 400 ns/op
BenchmarkWork/way=lib 1 100 ns/op 99 fast-%
BenchmarkWork/way=sdpgo 1 200 ns/op 0 fast-%
`))
	require.NoError(t, err)
	assert.Contains(t, r.table(&table{rows: []row{simple("Work", "Work", pingPong, tcp(2))}}),
		"| Work | TCP, 250 ns | 75.0 ns, 3.00x (2.0 to 4.0) | 150 ns, 1.50x (1.0 to 2.0), **short** | 2x | 99%, 0% |")
}
