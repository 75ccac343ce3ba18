//go:build linux

package fault

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet"
	"github.com/sdpnet/sdpnet/internal/bench"
	"github.com/sdpnet/sdpnet/internal/test/testenv"
	"github.com/sdpnet/sdpnet/internal/test/testnet"
)

// A peer is the state of a process that obeys the test's commands.
type peer struct {
	listener net.Listener
	accepted atomic.Int64
	serving  sync.WaitGroup // the calls of serve, and their connections
	load     *load
	conn     net.Conn
	out, in  testnet.Stream
	idle     []net.Conn
	hoard    []int
	squatter *squatter
	relay    *relay
	soak     *soakClient
	pacer    *pacer
	ballast  []byte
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

// stay makes one connection to an echo server, and uses it until it has moved up.
func stay(network, address string) (string, error) {
	c, err := dial(network, address)
	if err != nil {
		return "", err
	}
	defer c.Close()
	if err := testnet.EchoUntilMoved(c); err != nil {
		return "", err
	}
	return path(c), testnet.RoundTrip(c, 1, 100_000)
}

// decide uses a connection to an echo server until its stream has moved up, or has
// found that it cannot, and returns its path.
func decide(c net.Conn) (string, error) {
	for i := 0; !testnet.Moved(c) && sdpnet.TransportOf(c) != sdpnet.TCP; i++ {
		if err := testnet.RoundTrip(c, 1, 100); err != nil {
			return "", err
		}
		time.Sleep(time.Duration(i/20) * time.Millisecond)
	}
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
	case "inherit-plain":
		p.listener, err = net.FileListener(os.NewFile(3, "listener"))
	case "share-port":
		if p.listener, err = sharePort(args[0]); err != nil {
			return nil, err
		}
		return p.listener.Addr(), nil
	case "serve":
		l := p.listener
		p.serving.Go(func() { p.serve(l) })
	case "retire": // as a server does that has a successor
		err = p.retire()
	case "accepted":
		return p.accepted.Load(), nil
	case "accept":
		p.conn, err = p.listener.Accept()
	case "accept-and-half-close":
		if p.conn, err = p.listener.Accept(); err == nil {
			err = p.conn.(sdpnet.Conn).CloseWrite()
		}
	case "dial":
		p.conn, err = dial(args[0], args[1])
	case "visit":
		return visit(args[0], args[1])
	case "stay": // a visit that lasts until the stream has moved up
		return stay(args[0], args[1])
	case "path":
		return path(p.conn), nil
	case "decide":
		return decide(p.conn)
	case "type":
		return fmt.Sprintf("%T", p.conn), nil
	case "local":
		return p.conn.LocalAddr(), nil
	case "move-up":
		err = testnet.EchoUntilMoved(p.conn)
	case "round-trip":
		err = testnet.RoundTrip(p.conn, 1, number(args[0]))
	case "round-trips":
		err = carry(slices.Repeat([]net.Conn{p.conn}, number(args[0])), number(args[1]))
	case "load":
		p.load = startLoad(args[0])
	case "requests":
		return p.load.count(), nil
	case "unload":
		err = p.load.finish()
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
	case "warm":
		err = echoZeros(p.conn)
	case "drain":
		if err = p.in.Drain(p.conn); errors.Is(err, io.EOF) {
			return p.in.Offset, nil
		}
	case "receive":
		err = p.in.Receive(p.conn, number(args[0]), 10_000)
	case "sending":
		return sdpnet.InfoOf(p.conn).Sending, nil
	case "copy":
		return io.Copy(&p.in, p.conn)
	case "half-close":
		return "", p.conn.(sdpnet.Conn).CloseWrite()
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
	case "write-and-exit":
		if err = p.out.Send(p.conn, number(args[0])*number(args[1]), number(args[1])); err == nil {
			os.Exit(0)
		}
	case "fill":
		return testnet.Fill(p.conn, &p.out)
	case "delay":
		err = p.conn.(sdpnet.Conn).SetNoDelay(false)
	case "no-keepalive":
		err = p.conn.(sdpnet.Conn).SetKeepAlive(false)
	case "raw-echo":
		go rawEcho(p.conn)
	case "pace":
		p.pacer = startPacer(p.conn)
	case "paced":
		return p.pacer.trips.Load(), p.pacer.failure()
	case "unpace":
		err = p.pacer.finish()
	case "fast-bytes":
		return testnet.FastBytes(p.conn), nil
	case "close-write":
		err = p.conn.(sdpnet.Conn).CloseWrite()
	case "serve-http":
		go serveHTTP(p.listener)
	case "serve-frugally":
		p.ballast = bytes.Repeat([]byte{1}, number(args[0]))
		go serveFrugally(p.listener)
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
		err = carry(p.idle, number(args[0]))
	case "chat": // round trips in quick succession on each held connection, as a stream needs to move up
		for _, c := range p.idle {
			err = errors.Join(err, carry([]net.Conn{c, c, c}, number(args[0])))
		}
	case "carry-some":
		err = carry(p.idle[number(args[1]):number(args[2])], number(args[0]))
	case "moved": // the count of held connections that have
		return p.moved(), nil
	case "ports": // the lowest and highest of the held connections
		return p.ports(), nil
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
	case "processors":
		return fmt.Sprint(runtime.NumCPU(), runtime.GOMAXPROCS(0)), nil
	case "spin":
		err = spin(number(args[0]))
	case "exhaust":
		err = p.exhaust(number(args[0]))
	case "limit":
		err = limit(args[0], uint64(number(args[1])))
	case "map":
		_, err = syscall.Mmap(-1, 0, number(args[0]), syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_PRIVATE|syscall.MAP_ANON)
	case "limit-files":
		err = limitFileSize(0)
	case "relieve":
		err = p.relieve()
	case "deny":
		err = deny(args[0])
	case "forbid": // on pain of death
		err = filter(args[0], unix.SECCOMP_RET_KILL_PROCESS)
	case "lock-future-memory":
		err = unix.Mlockall(unix.MCL_FUTURE)
	case "make-trunks":
		return makeTrunks(args[0], number(args[1])), nil
	case "hold-quietly": // connections that the server need not accept
		for i := 0; i < number(args[2]) && err == nil; i++ {
			var c net.Conn
			c, err = dial(args[0], args[1])
			p.idle = append(p.idle, c)
		}
	case "isolate":
		err = isolate(args[0], args[1:])
	case "mount-proc":
		err = errors.Join(os.Mkdir("/proc", 0o755), syscall.Mount("proc", "/proc", "proc", 0, ""))
	case "loopback":
		err = testenv.LoopbackUp()
	case "setuid":
		err = errors.Join(syscall.Setgroups(nil), syscall.Setgid(number(args[0])), syscall.Setuid(number(args[0])))
	case "squat":
		p.squatter, err = squat(args[0], args[1])
	case "hold-name":
		var c net.PacketConn
		if c, err = net.ListenPacket("unixgram", args[0]); err == nil {
			p.idle = append(p.idle, c.(net.Conn))
		}
	case "offer":
		p.squatter, err = offerToAll(args[0])
	case "knock":
		return knock(args[0])
	case "callers":
		return p.squatter.callers.Load(), nil
	case "loot":
		return p.squatter.loot.Load(), nil
	case "displace":
		p.relay, err = displace(args[0])
	case "relayed":
		return p.relay.loot(), nil
	case "serve-workloads":
		go new(bench.Server).Serve(p.listener)
	case "rate":
		return rate(args[0], args[1])
	case "soak":
		p.soak = startSoak(args[0], args[1], args[2], uint64(number(args[3])))
	case "has-moved-down":
		if p.soak.movedDown.Load() == 0 {
			err = errors.New("no stream has moved up and down")
		}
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
			p.serving.Go(func() { testnet.Echo(c) })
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
