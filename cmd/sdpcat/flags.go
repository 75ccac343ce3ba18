package main

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"math"
	"net"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"
)

// flagSet is package flag with netcat's habits: flags may follow operands, and
// one-letter flags may be run together, as in -lv or -w5.
type flagSet struct {
	*flag.FlagSet
	help string
}

func newFlagSet(help string) flagSet {
	fs := flag.NewFlagSet("sdpcat", flag.ContinueOnError)
	fs.SetOutput(io.Discard)
	return flagSet{fs, help}
}

// parse sets the flags in args and returns the operands.
func (fs flagSet) parse(args []string) ([]string, error) {
	var flags, operands []string
	for len(args) > 0 {
		arg := args[0]
		args = args[1:]
		switch {
		case arg == "--":
			operands, args = append(operands, args...), nil
		case len(arg) < 2 || arg[0] != '-':
			operands = append(operands, arg)
		default:
			words := fs.unbundle(arg)
			flags = append(flags, words...)
			if fs.takesValue(strings.TrimLeft(words[len(words)-1], "-")) && len(args) > 0 {
				flags, args = append(flags, args[0]), args[1:]
			}
		}
	}
	switch err := fs.Parse(flags); {
	case errors.Is(err, flag.ErrHelp):
		fmt.Print(fs.help, "\nFlags:\n")
		fs.SetOutput(os.Stdout)
		fs.PrintDefaults()
		return nil, errHelped
	case err != nil:
		return nil, usageError(err.Error())
	}
	return operands, nil
}

// unbundle splits "-lvw5" into "-l", "-v" and "-w=5". It leaves anything else.
func (fs flagSet) unbundle(arg string) []string {
	if name, _, _ := strings.Cut(arg[1:], "="); fs.Lookup(name) != nil {
		return []string{arg}
	}
	var words []string
	for i := 1; i < len(arg); i++ {
		letter := arg[i : i+1]
		if fs.Lookup(letter) == nil {
			return []string{arg}
		}
		if fs.takesValue(letter) && i+1 < len(arg) {
			return append(words, "-"+letter+"="+strings.TrimPrefix(arg[i+1:], "="))
		}
		words = append(words, "-"+letter)
	}
	return words
}

func (fs flagSet) takesValue(name string) bool {
	f := fs.Lookup(name)
	if f == nil {
		return false
	}
	_, isBool := f.Value.(interface{ IsBoolFlag() bool })
	return !isBool
}

// forever is a time that never runs out.
const forever time.Duration = -1

// seconds defines a flag that takes a number of seconds, or a Go duration. One
// whose default is forever takes any negative time for that.
func (fs flagSet) seconds(name string, value time.Duration, usage string) *time.Duration {
	mayBeForever := value == forever
	if value > 0 {
		usage += fmt.Sprintf(" (default %v)", value.Seconds())
	}
	fs.Func(name, usage, func(s string) (err error) {
		if n, numErr := strconv.ParseFloat(s, 64); numErr == nil && math.Abs(n) < 1e9 {
			value = time.Duration(n * float64(time.Second))
		} else {
			value, err = time.ParseDuration(s)
		}
		if value = max(value, forever); err != nil || value == forever && !mayBeForever {
			return errors.New("want seconds, or a time such as 500ms")
		}
		return nil
	})
	return &value
}

// alias gives the flag called name a second name.
func (fs flagSet) alias(alias, name string) {
	fs.Var(fs.Lookup(name).Value, alias, "the same as -"+name)
}

// bytes defines a flag that takes 1 to limit bytes, with K or M for KiB or MiB.
func (fs flagSet) bytes(name string, limit int, usage string) *int {
	var value int
	fs.Func(name, usage, func(s string) error {
		unit := 1
		if digits, ok := strings.CutSuffix(strings.ToUpper(s), "K"); ok {
			s, unit = digits, 1<<10
		} else if digits, ok := strings.CutSuffix(strings.ToUpper(s), "M"); ok {
			s, unit = digits, 1<<20
		}
		n, err := strconv.Atoi(s)
		if err != nil || n < 1 || n > limit/unit {
			return fmt.Errorf("want 1 to %d bytes, such as 100 or 16K", limit)
		}
		value = n * unit
		return nil
	})
	return &value
}

// A network is one of the stream networks that Dial and Listen take.
type network string

var networks = []network{"tcp", "tcp4", "tcp6", "sdp", "shm", "rdma", "unix"}

func (fs flagSet) network(name, usage string) *network {
	value := network("tcp")
	fs.Func(name, usage+" (default tcp)", func(s string) error {
		if value = network(s); !slices.Contains(networks, value) {
			return fmt.Errorf("want one of %v", networks)
		}
		return nil
	})
	return &value
}

// address makes an address of HOST PORT or HOST:PORT, or for a listener of
// PORT alone. On the network unix it takes one path.
func (n network) address(operands []string, listening bool) (string, error) {
	if n == "unix" {
		if len(operands) != 1 || operands[0] == "" {
			return "", usagef("want the path of one Unix socket")
		}
		return operands[0], nil
	}
	var host, port string
	switch {
	case len(operands) == 2:
		host, port = strings.TrimSuffix(strings.TrimPrefix(operands[0], "["), "]"), operands[1]
	case len(operands) == 1 && strings.Contains(operands[0], ":"):
		var err error
		if host, port, err = net.SplitHostPort(operands[0]); err != nil {
			return "", usageError(err.Error())
		}
	case len(operands) == 1 && listening:
		port = operands[0]
	case listening:
		return "", usagef("want [HOST] PORT to listen on")
	default:
		return "", usagef("want HOST PORT or HOST:PORT")
	}
	number, err := net.LookupPort("tcp", port)
	if err != nil || port == "" || number == 0 && !listening {
		return "", usagef("%q is not a port", port)
	}
	return net.JoinHostPort(host, strconv.Itoa(number)), nil
}
