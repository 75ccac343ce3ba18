//go:build linux

package release

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"sync"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/test/testenv"
	"github.com/sdpnet/sdpnet/internal/test/testnet"
)

// A version is the name of one of the two programs.
type version string

const (
	released version = "released"
	current  version = "current"
)

// built is the folder that holds both programs.
var built = os.Getenv("SDPNET_TEST_SDPCATS")

func TestMain(m *testing.M) {
	testenv.AwaitFastPaths()
	given := built
	m.Run()
	if built != given {
		_ = os.RemoveAll(built)
	}
}

var build = sync.OnceValue(func() (err error) {
	if built != "" {
		return nil
	}
	if built, err = os.MkdirTemp("", "sdpcats"); err != nil {
		return err
	}
	if text, err := exec.Command("../../scripts/released", "sdpcats", built).CombinedOutput(); err != nil {
		return fmt.Errorf("%w: %s", err, text)
	}
	return os.Chmod(built, 0o755) // for other users
})

func (v version) path(t *testing.T) string {
	t.Helper()
	if built == "" && exec.Command("git", "rev-parse").Run() != nil {
		testenv.Missing(t, "needs the repository's history")
	}
	require.NoError(t, build())
	return filepath.Join(built, string(v))
}

// An end describes the client or the server.
type end struct {
	version version
	network string
	uid     uint32
	env     []string
}

func (e end) with(env ...string) end {
	e.env = env
	return e
}

// A run is an end's process, which sends one stream and checks the other's.
type run struct {
	*testnet.Call
	stderr   string // a file's path
	received testnet.Stream
}

// size is enough for a stream to go round its link's buffers.
func size() int { return testenv.Scale(1_500_000, 200_000) }

func (e end) start(t *testing.T, sends, receives uint32, args ...string) *run {
	t.Helper()
	path := e.version.path(t)
	ctx, kill := context.WithCancel(context.Background())
	cmd := exec.CommandContext(ctx, path, append([]string{"-v", "-net", e.network}, args...)...)
	stderr, err := os.CreateTemp(t.TempDir(), "stderr")
	require.NoError(t, err)
	defer stderr.Close()
	r := &run{stderr: stderr.Name(), received: testnet.Stream{ID: receives}}
	cmd.Dir, cmd.Env = "/", append(os.Environ(), e.env...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = bytes.NewReader(testnet.Stream{ID: sends}.Peek(size())), &r.received, stderr
	if e.uid != 0 {
		testenv.NeedRoot(t, "run sdpcat as another user")
		cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: e.uid, Gid: e.uid}}
	}
	require.NoError(t, cmd.Start())
	r.Call = testnet.Go(cmd.Wait)
	t.Cleanup(func() {
		kill()
		<-r.Done()
		if t.Failed() {
			t.Logf("standard error of %v:\n%s", cmd.Args, r.said())
		}
	})
	return r
}

func (r *run) said() string {
	text, _ := os.ReadFile(r.stderr)
	return string(text)
}

// await returns the group of pattern, once that matches the standard error.
func (r *run) await(t *testing.T, pattern string) string {
	t.Helper()
	var match []string
	testenv.Eventually(t, func() error {
		if match = regexp.MustCompile(pattern).FindStringSubmatch(r.said()); match == nil {
			return fmt.Errorf("sdpcat has not said %q", pattern)
		}
		return nil
	})
	return match[1]
}

// meet starts the server at address, and then the client.
func meet(t *testing.T, client, server end, address string) (dialer, listener *run) {
	t.Helper()
	listener = server.start(t, 1, 2, "-l", address)
	if bound := listener.await(t, `listening on (\S+)\n`); server.network != "unix" {
		address = bound
	}
	return client.start(t, 2, 1, address), listener
}

// exchange checks that a stream goes each way, and that each end names one of the
// transports in want.
func exchange(t *testing.T, client, server end, address string, want ...string) {
	t.Helper()
	dialer, listener := meet(t, client, server, address)
	for _, r := range []*run{dialer, listener} {
		require.NoError(t, r.Wait(t))
		require.EqualValues(t, size(), r.received.Offset)
		require.Contains(t, want, r.await(t, `connect.* over (\w+)`))
	}
}
