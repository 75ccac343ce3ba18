package testenv

import (
	"bufio"
	"fmt"
	"os"
	"strings"
	"testing"
)

const roleVariable = "SDPNET_TEST_ROLE"

// A Role is the main function of a process that a test starts. It talks with
// the test through [Say] and [Hear]. An error is printed and gives status 1.
type Role func(args []string) error

// Main is the body of a TestMain. It runs the tests, after [AwaitFastPaths], or
// in a process that a test started, that process's role. It does not return.
func Main(m *testing.M, roles map[string]Role) {
	SetMoves(os.Getenv(moveVariable))
	name := os.Getenv(roleVariable)
	if name == "" {
		AwaitFastPaths()
		os.Exit(m.Run())
	}
	role, ok := roles[name]
	if !ok {
		fmt.Fprintf(os.Stderr, "no role is named %q\n", name)
		os.Exit(2)
	}
	if err := role(os.Args[1:]); err != nil {
		fmt.Fprintf(os.Stderr, "%s: %v\n", name, err)
		os.Exit(1)
	}
	os.Exit(0)
}

// Say sends the test one line, formatted as by Println.
func Say(words ...any) { fmt.Fprintln(os.Stdout, words...) }

var fromTest = bufio.NewReader(os.Stdin)

// Hear waits for the test's next line. It returns false once the test has
// closed the process's input, or has died.
func Hear() (string, bool) {
	line, err := fromTest.ReadString('\n')
	return strings.TrimSuffix(line, "\n"), err == nil
}
