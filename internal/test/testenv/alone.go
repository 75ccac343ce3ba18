package testenv

import (
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"
)

const aloneVariable = "SDPNET_TEST_ALONE"

// Alone runs f as the only test of a new process, for a test of what a process
// does first, or of what it leaves behind.
func Alone(t *testing.T, f func()) {
	t.Helper()
	if os.Getenv(aloneVariable) == t.Name() {
		f()
		return
	}
	pattern := "^" + strings.ReplaceAll(regexp.QuoteMeta(t.Name()), "/", "$/^") + "$"
	cmd := exec.Command(os.Args[0], "-test.v", "-test.run", pattern, "-test.timeout", (2 * Patience()).String())
	cmd.Env = append(os.Environ(), aloneVariable+"="+t.Name(), "GORACE=atexit_sleep_ms=0")
	if text, err := cmd.CombinedOutput(); err != nil || !strings.Contains(string(text), "--- PASS: "+t.Name()) {
		t.Fatalf("in a process of its own: %v\n%s", err, text)
	}
}
