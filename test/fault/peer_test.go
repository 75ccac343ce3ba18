//go:build linux

package fault

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet"
	"github.com/sdpnet/sdpnet/internal/test/testenv"
	"github.com/sdpnet/sdpnet/internal/test/testnet"
)

// A peer is the state of a process that obeys the test's commands.
type peer struct {
	listener net.Listener
	accepted atomic.Int64
	conn     net.Conn
	out, in  testnet.Stream
	idle     []net.Conn
	hoard    []int
	squatter *squatter
	soak     *soakClient
}

// runPeer answers each command with a line that starts with "ok" or "error".
func runPeer([]string) error {
	p := new(peer)
	for line, ok := testenv.Hear(); ok; line, ok = testenv.Hear() {
		words := strings.Fields(line)
		if answer, err := p.obey(words[0], words[1:]); err != nil {
			testenv.Say("error", strings.ReplaceAll(err.Error(), "\n", "; "))
		} else {
			testenv.Say("ok", answer)
		}
	}
	return nil
}

func number(s string) int {
	n, err := strconv.Atoi(s)
	if err != nil {
		panic(err)
	}
	return n
}

// upgradedUnix stands for the network "unix" with Options.UpgradeUnix.
const upgradedUnix = "unix+shm"

func listen(network, address string) (net.Listener, error) {
	switch network {
	case "unix":
		return net.Listen(network, address)
	case upgradedUnix:
		config := sdpnet.ListenConfig{Options: sdpnet.Options{UpgradeUnix: true}}
		return config.Listen(context.Background(), "unix", address)
	}
	return testnet.ListenAt(network, address)
}

func dial(network, address string) (net.Conn, error) {
	switch network {
	case "unix":
		return net.Dial(network, address)
	case upgradedUnix:
		d := sdpnet.Dialer{Options: sdpnet.Options{UpgradeUnix: true}}
		return d.Dial("unix", address)
	}
	return testnet.DialTo(network, address)
}

// path names c's transport, and after it why shared memory was passed over.
func path(c net.Conn) string {
	info := sdpnet.InfoOf(c)
	for _, why := range info.PassedOver {
		if why.Transport == sdpnet.SHM {
			return fmt.Sprint(info.Transport, " because ", why)
		}
	}
	return info.Transport.String()
}

// visit makes one connection to an echo server, and returns its path.
func visit(network, address string) (string, error) {
	c, err := dial(network, address)
	if err != nil {
		return "", err
	}
	defer c.Close()
	return path(c), testnet.RoundTrip(c, 1, 100)
}

func (p *peer) obey(command string, args []string) (answer any, err error) {
	switch command {
	case "listen":
		if p.listener, err = listen(args[0], args[1]); err != nil {
			return nil, err
		}
		return p.listener.Addr(), nil
	case "inherit": // the listening socket in descriptor 3
		l, err := net.FileListener(os.NewFile(3, "listener"))
		if err == nil {
			p.listener, err = sdpnet.Upgrade(l.(*net.TCPListener))
		}
		return "", err
	case "serve":
		go p.serve(p.listener)
	case "accepted":
		return p.accepted.Load(), nil
	case "accept":
		p.conn, err = p.listener.Accept()
	case "dial":
		p.conn, err = dial(args[0], args[1])
	case "visit":
		return visit(args[0], args[1])
	case "churn": // visits in the background until killed
		go func() {
			for {
				_, _ = visit(args[0], args[1])
			}
		}()
	case "send":
		err = p.out.Send(p.conn, number(args[0]), 10_000)
	case "flood": // in the background, keeping in descriptor 3 the count that Write took
		go p.flood(os.NewFile(3, "count"))
	case "echo":
		go testnet.Echo(p.conn)
	case "drain":
		if err = p.in.Drain(p.conn); errors.Is(err, io.EOF) {
			return p.in.Offset, nil
		}
	case "close":
		err = p.conn.Close()
	case "close-listener":
		err = p.listener.Close()
	case "send-and-exit":
		err = p.out.Send(p.conn, number(args[0]), 10_000)
		if err == nil && args[1] == "true" {
			err = p.conn.Close()
		}
		if err == nil {
			os.Exit(0)
		}
	case "spawn": // a child that takes this process's commands from now on
		child := exec.Command("/proc/self/exe")
		child.Stdin, child.Stdout = os.Stdin, os.Stdout
		if err = child.Start(); err == nil {
			testenv.Say("ok", "")
			_ = child.Wait()
			os.Exit(0)
		}
	case "pid":
		return os.Getpid(), nil
	case "hold":
		err = p.hold(args[0], args[1], number(args[2]))
	case "carry":
		err = p.carry(number(args[0]))
	case "drop":
		for _, c := range p.idle {
			err = errors.Join(err, c.Close())
		}
		p.idle = nil
	case "visits":
		err = visits(args[0], args[1], number(args[2]))
	case "usage":
		return measure()
	case "cpu":
		return cpuTime()
	case "exhaust":
		err = p.exhaust(number(args[0]))
	case "limit-files":
		err = limitFileSize(0)
	case "relieve":
		err = p.relieve()
	case "deny":
		err = deny(args[0])
	case "isolate":
		err = isolate(args[0], args[1:])
	case "loopback":
		err = loopbackUp()
	case "setuid":
		err = errors.Join(syscall.Setgroups(nil), syscall.Setgid(number(args[0])), syscall.Setuid(number(args[0])))
	case "squat":
		p.squatter, err = squat(args[0], args[1])
	case "loot":
		return p.squatter.loot.Load(), nil
	case "soak":
		p.soak = startSoak(args[0], args[1], args[2], uint64(number(args[3])))
	case "finish":
		return p.soak.finish()
	default:
		panic("unknown command " + command)
	}
	return "", err
}

// serve echoes. Like net/http, it outlasts a temporary error of Accept, and
// dies of any other.
func (p *peer) serve(l net.Listener) {
	for {
		c, err := l.Accept()
		if err == nil {
			p.accepted.Add(1)
			go testnet.Echo(c)
		} else if errors.Is(err, net.ErrClosed) {
			return
		} else if e, ok := err.(interface{ Temporary() bool }); ok && e.Temporary() {
			time.Sleep(5 * time.Millisecond)
		} else {
			panic(err)
		}
	}
}

func (p *peer) flood(count *os.File) {
	for size := 1; p.out.Send(p.conn, size, size) == nil; size = size*7%200_003 + 1 {
		if _, err := count.WriteAt(binary.LittleEndian.AppendUint64(nil, uint64(p.out.Offset)), 0); err != nil {
			panic(err)
		}
	}
}
