package sdprun

import (
	"os/exec"
	"regexp"
	"testing"

	"github.com/stretchr/testify/require"
)

// Each of CPython's tests must pass with the shim if it passes without. Their connections
// are so short that moves must be forced, and few get as far as the link.
func TestPythonsOwnTests(t *testing.T) {
	t.Parallel()
	args := []string{"-m", "test", "-v", "-j2", "--timeout", "100", "test_socket", "test_selectors", "test_epoll", "test_poll", "test_select",
		"test_asyncio.test_streams", "test_asyncio.test_sock_lowlevel", "test_asyncio.test_sendfile"}
	for _, other := range []string{"*UDP*", "*SCTP*", "*CAN*", "*RDS*", "*TIPC*", "*VSOCK*", "*Bluetooth*", "*Crypto*", "*QIPCRTR*", "*above_fd_setsize*"} {
		args = append(args, "-i", other)
	}
	plain := start(t, exec.Command(python, args...))
	moved := start(t, with(shimmed(append([]string{python}, args...)...), forced, "SDPNET_DEBUG=1"))
	failures := func(p *process) []string {
		_ = p.wait()
		require.Contains(t, p.String(), "Total duration")
		return regexp.MustCompile(`(?m)^(FAIL|ERROR): .*$`).FindAllString(p.String(), -1)
	}
	require.Subset(t, failures(plain), failures(moved))
	count := func(pattern string) int { return len(regexp.MustCompile(pattern).FindAllString(moved.String(), -1)) }
	passes, moves := count(`(?m)\bok$`), count(`to=shm`)
	t.Logf("%d tests passed, with %d moves; these fail without sdprun: %q", passes, moves, failures(plain))
	require.Greater(t, passes, 400)
	require.NotZero(t, moves)
}
