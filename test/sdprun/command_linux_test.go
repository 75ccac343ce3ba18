package sdprun

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestItBecomesTheProgram(t *testing.T) {
	p := start(t, with(shimmed("sh", "-c", `echo $$ "$0" "$LD_PRELOAD"; exit 7`, "-install"), "PATH=/bin"))
	require.EqualError(t, p.wait(), "exit status 7")
	require.Equal(t, fmt.Sprintln(p.Process.Pid, "-install", filepath.Join(folder, "plain", "libsdprun.so")), p.String())
}

func TestItBuildsAtFirstUse(t *testing.T) {
	cache := []string{"GOCACHE=" + strings.TrimSpace(output(t, exec.Command("go", "env", "GOCACHE"))), "XDG_CACHE_HOME=" + t.TempDir()}
	run := func(env ...string) *process {
		p := start(t, with(exec.Command(filepath.Join(folder, "sdprun"), "/bin/grep", "-c", "libsdprun.so", "/proc/self/maps"), append(env, cache...)...))
		_ = p.wait()
		return p
	}
	require.Contains(t, run("PATH=/nowhere").String(), "go is not in PATH: install Go")
	require.Contains(t, run("CC=no-cc").String(), "install a C compiler")
	require.Regexp(t, `^sdprun: building .*\n[1-9]\n$`, run().String())
	require.Regexp(t, `^[1-9]\n$`, run("PATH=/nowhere").String())
}

func TestItSaysWhatItCannotDo(t *testing.T) {
	dir := openFolder(t)
	static, setuid := filepath.Join(dir, "static"), filepath.Join(dir, "setuid")
	output(t, exec.Command("sh", "-ec", `echo 'int main(void) { return 0; }' | gcc -static -xc -o "$0" -; cp /bin/true "$1"; chown 65534 "$1"; chmod u+s "$1"`, static, setuid))
	for _, c := range []struct {
		cmd    *exec.Cmd
		status int
		says   string
	}{
		{shimmed(static), 0, "is linked statically, so sdprun leaves it on TCP"},
		{shimmed(setuid), 0, "is setuid or setgid"},
		{shimmed(os.Args[0], "-test.list=none"), 0, "needs sdpgo"},
		{shimmed("no-such-program"), 127, "not found"},
		{shimmed(), 125, "Usage"},
		{with(shimmed("true"), "SDPNET_TRANSPORTS=rdma,tcp"), 125, "sdprun has only shared memory"},
		{with(shimmed("true"), "SDPNET_PORTS=http"), 125, "SDPNET_PORTS has"},
		{with(shimmed("sh", "-c", `echo "[$LD_PRELOAD]"`), "SDPNET_TRANSPORTS=off"), 0, "[]"},
	} {
		p := start(t, c.cmd)
		_ = p.wait()
		require.Equal(t, c.status, p.ProcessState.Sys().(syscall.WaitStatus).ExitStatus())
		require.Contains(t, p.String(), c.says)
	}
}

func TestTheOracleThroughTheShim(t *testing.T) {
	shim := "LD_PRELOAD=" + filepath.Join(folder, "plain", "libsdprun.so")
	for _, moves := range []string{"eager", "random"} {
		t.Run(moves, func(t *testing.T) {
			t.Parallel()
			oracle := exec.Command(filepath.Join(folder, "parity.test"), "-test.v", "-test.run=TestOracleThroughShim")
			text := output(t, with(oracle, shim, "SDPNET_TEST_MOVE="+moves))
			require.Contains(t, text, "--- PASS: TestOracleThroughShim ")
			t.Log(text)
		})
	}
}
