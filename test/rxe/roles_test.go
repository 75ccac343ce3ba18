//go:build linux

package rxe

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"flag"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"os/signal"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet"
	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/link/rdma"
	"github.com/sdpnet/sdpnet/internal/link/rdmacm"
	"github.com/sdpnet/sdpnet/internal/test/testenv"
	"github.com/sdpnet/sdpnet/internal/test/testnet"
	"github.com/sdpnet/sdpnet/sdp"
)

func init() {
	roles["echo"], roles["dial"], roles["hold"], roles["many"], roles["squat"] = echo, dial, hold, many, squat
}

// settings are the flags of the roles. The operand is an address.
type settings struct {
	network, address string
	keepAlive, wait  time.Duration
	count, bulk      int
	quiet, up, reuse bool
	tos, want        int
	timeout          time.Duration
	setuid           string
	prompts          chan os.Signal // the test sends SIGUSR1 to say "go on"
}

func parse(args []string) (s settings) {
	fs := flag.NewFlagSet("peer", flag.ExitOnError)
	fs.StringVar(&s.network, "net", "tcp", `an sdpnet network, or "plain" for package net`)
	fs.DurationVar(&s.keepAlive, "keepalive", 0, "")
	fs.DurationVar(&s.wait, "wait", 0, "Options.HandshakeTimeout")
	fs.IntVar(&s.count, "n", 1, "connections")
	fs.IntVar(&s.bulk, "bulk", 0, "how many of them also carry bulk data")
	fs.BoolVar(&s.quiet, "q", false, "")
	fs.BoolVar(&s.up, "up", false, "use each connection until it is on RDMA")
	fs.BoolVar(&s.reuse, "reuse", false, "set SO_REUSEPORT")
	fs.IntVar(&s.tos, "tos", 0, "IP_TOS")
	fs.IntVar(&s.want, "want", 0, "how many connections must come to be on RDMA")
	fs.DurationVar(&s.timeout, "timeout", 0, "of a dial")
	fs.StringVar(&s.setuid, "setuid", "", `give up root "first", or when "prompted"`)
	_ = fs.Parse(args)
	s.address, s.prompts = fs.Arg(0), make(chan os.Signal, 1)
	signal.Notify(s.prompts, syscall.SIGUSR1)
	return s
}

// patient is for tests that must get RDMA under "tcp", however slow the guests.
const patient = "-wait 1m"

func (s settings) dial() (net.Conn, error) {
	d := sdpnet.Dialer{KeepAlive: s.keepAlive, Timeout: s.timeout, Control: s.control, Options: sdpnet.Options{HandshakeTimeout: s.wait}}
	return d.Dial(s.network, s.address)
}

func (s settings) control(_, _ string, raw syscall.RawConn) (err error) {
	return errors.Join(raw.Control(func(fd uintptr) {
		if s.reuse {
			err = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_REUSEPORT, 1)
		}
		if s.tos != 0 && err == nil {
			err = unix.SetsockoptInt(int(fd), unix.IPPROTO_IP, unix.IP_TOS, s.tos)
		}
	}), err)
}

const nobody = 65534

// pinned is the kernel's count, in KiB.
func pinned() (kib int) {
	status, _ := os.ReadFile("/proc/self/status")
	_, rest, _ := strings.Cut(string(status), "VmPin:")
	if _, err := fmt.Sscan(rest, &kib); err != nil {
		panic(err)
	}
	return kib
}

// watchPinned returns a function that gives the peak so far.
func watchPinned() func() int {
	var mu sync.Mutex
	var peak int
	look := func() int {
		mu.Lock()
		defer mu.Unlock()
		peak = max(peak, pinned())
		return peak
	}
	go func() {
		for range time.Tick(250 * time.Millisecond) { // arenas stay for longer
			look()
		}
	}()
	return look
}

// echo serves until it is killed, and reports its pinned memory when prompted.
func echo(args []string) error {
	s := parse(args)
	lc := sdpnet.ListenConfig{KeepAlive: s.keepAlive, Control: s.control}
	listen := lc.Listen
	if s.network == "plain" {
		s.network, listen = "tcp", new(net.ListenConfig).Listen
	}
	if s.setuid == "first" {
		if err := syscall.Setuid(nobody); err != nil {
			return err
		}
	}
	l, err := listen(context.Background(), s.network, s.address)
	if err != nil {
		return err
	}
	peak := watchPinned()
	go func() {
		for range s.prompts {
			if s.setuid == "prompted" {
				testenv.Say("setuid", syscall.Setuid(nobody))
			}
			testenv.Say("VmPin", peak(), pinned())
		}
	}()
	testenv.Say("listening on", l.Addr())
	for {
		c, err := l.Accept()
		if err != nil {
			return err
		}
		go func() {
			defer c.Close()
			if !s.quiet {
				testenv.Say("accepted", sdpnet.TransportOf(c), c.LocalAddr(), c.RemoteAddr())
			}
			n, err := io.CopyBuffer(struct{ io.Writer }{c}, struct{ io.Reader }{c}, make([]byte, 64<<10))
			if !s.quiet || err != nil {
				testenv.Say("ended", n, err)
			}
			if why := passedOver(c); strings.Contains(why, "memlock") {
				testenv.Say("why", why)
			}
		}()
	}
}

// exchange checks that size random bytes come back.
func exchange(c net.Conn, size int) error {
	sent, got := make([]byte, size), make([]byte, size)
	rand.Read(sent)
	if _, err := c.Write(sent); err != nil {
		return err
	}
	if _, err := io.ReadFull(c, got); err != nil {
		return err
	}
	if !bytes.Equal(sent, got) {
		return errors.New("the echo differs")
	}
	return nil
}

func passedOver(c net.Conn) string {
	for _, p := range sdpnet.InfoOf(c).PassedOver {
		if p.Transport == sdpnet.RDMA {
			return p.Error()
		}
	}
	return ""
}

func onRDMA(c net.Conn) bool {
	info := sdpnet.InfoOf(c)
	return info.Sending == sdpnet.RDMA && info.Paths.RDMA.Received > 0
}

// moveUp has zeros echoed until they travel over RDMA.
func moveUp(c net.Conn) error {
	for zeros := make([]byte, 10); !onRDMA(c); time.Sleep(5 * time.Millisecond) {
		if _, plain := c.(*net.TCPConn); plain {
			return errors.New("the connection is plain: " + passedOver(c))
		}
		if _, err := c.Write(zeros); err != nil {
			return err
		}
		if _, err := io.ReadFull(c, zeros); err != nil {
			return err
		}
	}
	return nil
}

// carryOnRDMA has a MiB echoed until most of one has travelled over RDMA.
func carryOnRDMA(c net.Conn) error {
	for id := uint32(0); ; id++ {
		before := testnet.FastBytes(c)
		if err := testnet.RoundTrip(c, id, 1<<20); err != nil || testnet.FastBytes(c)-before > 3<<19 {
			return err
		}
		if moves := sdpnet.InfoOf(c).Moves; len(moves) > 6 {
			return fmt.Errorf("the stream bounces: %v", moves)
		}
		if err := moveUp(c); err != nil {
			return err
		}
	}
}

// dial makes connections one after another, and says how each went.
func dial(args []string) error {
	s := parse(args)
	for range s.count {
		start := time.Now()
		c, err := s.dial()
		took := time.Since(start)
		if err != nil {
			return err
		}
		if s.up {
			err = moveUp(c)
		}
		if s.bulk > 0 && err == nil {
			err = carryOnRDMA(c)
		}
		if err := errors.Join(err, exchange(c, 100), c.Close()); err != nil {
			return err
		}
		testenv.Say("connected", sdpnet.TransportOf(c), c.RemoteAddr(), c.LocalAddr(), "in", took, passedOver(c))
	}
	return nil
}

// hold leaves a connection alone, with an echo on its way, until it is prompted.
// Then it reads that, tries another exchange, and tries a new connection.
func hold(args []string) error {
	s := parse(args)
	c, err := s.dial()
	if err != nil {
		return err
	}
	const unread = "left unread"
	if _, err := io.WriteString(c, unread); err != nil {
		return err
	}
	for sdpnet.InfoOf(c).Counters.MessagesReceived == 0 {
		time.Sleep(10 * time.Millisecond)
	}
	testenv.Say("holding", sdpnet.TransportOf(c))
	<-s.prompts
	testenv.Say("pinned", pinned())
	got := make([]byte, len(unread))
	_, err = io.ReadFull(c, got)
	testenv.Say("read", string(got), err)
	testenv.Say("exchange", exchange(c, 100))
	<-s.prompts
	if c, err = s.dial(); err != nil {
		return err
	}
	testenv.Say("again", sdpnet.TransportOf(c), exchange(c, 100))
	return c.Close()
}

const progressEvery = 20

// each runs f for every connection at once.
func each(conns []net.Conn, f func(i int, c net.Conn) error) error {
	errs := make([]error, len(conns))
	var wg sync.WaitGroup
	for i, c := range conns {
		wg.Go(func() { errs[i] = f(i, c) })
	}
	wg.Wait()
	return errors.Join(errs...)
}

// many opens connections that all stay open: direct ones in turn, and anchored ones
// at once. It uses them until enough are on RDMA and no more come, and closes them.
// Then it waits for its pinned memory to go, and dials once more.
func many(args []string) error {
	s := parse(args)
	peak, conns := watchPinned(), make([]net.Conn, s.count)
	open := func(i int) (err error) {
		if conns[i], err = s.dial(); err != nil {
			return fmt.Errorf("connection %d: %w", i, err)
		}
		if (i+1)%progressEvery == 0 {
			testenv.Say("opened", i+1)
		}
		return nil
	}
	start := time.Now()
	if s.network == "tcp" {
		if err := each(conns, func(i int, _ net.Conn) error { return open(i) }); err != nil {
			return err
		}
	}
	dialed, chosen := time.Since(start), 0
	for i := range conns {
		if conns[i] == nil {
			if err := open(i); err != nil {
				return err
			}
		}
		if sdpnet.TransportOf(conns[i]) == sdpnet.RDMA {
			chosen++
		}
		if i < s.bulk {
			if err := exchange(conns[i], 128<<10); err != nil {
				return fmt.Errorf("connection %d: %w", i, err)
			}
		}
	}
	up := 0
	for grew := time.Now(); up < s.want || up < s.count && time.Since(grew) < 3*time.Second; time.Sleep(200 * time.Millisecond) {
		behind := slices.DeleteFunc(slices.Clone(conns), onRDMA)
		if now := s.count - len(behind); now > up {
			up, grew = now, time.Now()
		}
		// Writes that are far apart stay on TCP. So each has a burst, and only a few at a time.
		for few := range slices.Chunk(behind, 10) {
			err := each(few, func(_ int, c net.Conn) error {
				return errors.Join(exchange(c, 100), exchange(c, 100), exchange(c, 100))
			})
			if err != nil {
				return err
			}
		}
	}
	testenv.Say("times", dialed, time.Since(start))
	if i := slices.IndexFunc(conns, func(c net.Conn) bool { return strings.Contains(passedOver(c), "memlock") }); i >= 0 {
		testenv.Say("why", passedOver(conns[i]))
	}
	err := errors.Join(
		each(conns, func(_ int, c net.Conn) error { return exchange(c, 3000) }),
		each(conns, func(_ int, c net.Conn) error { return c.Close() }))
	if err != nil {
		return err
	}
	testenv.Say("counts", chosen, up, peak())
	for pinned() > 0 || sdpnet.ReadStats().PinnedBytes > 0 {
		time.Sleep(100 * time.Millisecond)
	}
	<-s.prompts
	c, err := s.dial()
	if err != nil {
		return err
	}
	testenv.Say("again", sdpnet.TransportOf(c), moveUp(c))
	return c.Close()
}

// squat serves an RDMA port whose TCP port is someone else's. It accepts every direct
// dial, and says whether the dialer then confirms it.
func squat(args []string) error {
	s := parse(args)
	cfg := &config.Config{Log: slog.New(slog.DiscardHandler)}
	handle := func(r *rdmacm.Request) {
		theirs, err := sdp.ParseHello(r.Data)
		if err != nil {
			r.Reject(config.RefusedMalformed)
			return
		}
		go func() {
			l, err := rdma.NewLink(context.Background(), r.Endpoint, cfg)
			if err != nil {
				panic(err)
			}
			ours, outcome := sdp.NewHello(l, cfg), "nothing"
			if l.Accept(ours.AppendAck(nil)) == nil && sdp.Open(l, ours, theirs, cfg).AwaitConfirm(time.Now().Add(20*time.Second)) == nil {
				outcome = "delivered"
			}
			testenv.Say("outcome", outcome)
		}()
	}
	if _, err := rdmacm.Listen(netip.MustParseAddrPort(s.address), rdmacm.ListenOptions{Config: cfg, Handle: handle}); err != nil {
		return err
	}
	testenv.Say("listening on", s.address)
	<-s.prompts
	return nil
}
