package testenv

import (
	"errors"
	"os"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestMain(m *testing.M) {
	Main(m, map[string]Role{
		"identity": func([]string) error {
			Say(os.Getuid(), os.Getpid() == 1)
			return nil
		},
		"parrot": func(args []string) error {
			for line, ok := Hear(); ok; line, ok = Hear() {
				Say(args[0], line)
			}
			return errors.New("end of input")
		},
	})
}

func TestProcessConverses(t *testing.T) {
	p := Start(t, "parrot", "heard")
	p.Stop()
	p.Send("one", 2)
	p.Continue()
	p.Expect("heard one 2")
	require.EqualError(t, p.Wait(), "exit status 1")
	require.Equal(t, "parrot: end of input\n", p.Stderr())
}

func TestProcessIdentity(t *testing.T) {
	Spec{Role: "identity", UID: Nobody}.Start(t).Expect("65534 false")
	Spec{
		Role: "identity", UID: Nobody,
		Namespaces: syscall.CLONE_NEWUSER | syscall.CLONE_NEWPID | syscall.CLONE_NEWNS,
	}.Start(t).Expect("0 true")
}
