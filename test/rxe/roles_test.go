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
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet"
	"github.com/sdpnet/sdpnet/cm"
	"github.com/sdpnet/sdpnet/internal/setup"
	"github.com/sdpnet/sdpnet/internal/test/testenv"
)

func init() {
	roles["echo"], roles["dial"], roles["hold"], roles["many"], roles["squat"] = echo, dial, hold, many, squat
}

// settings are the flags of the roles. The operand is an address.
type settings struct {
	network, address string
	keepAlive, wait  time.Duration
	count, bulk      int
	quiet            bool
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
	_ = fs.Parse(args)
	s.address, s.prompts = fs.Arg(0), make(chan os.Signal, 1)
	signal.Notify(s.prompts, syscall.SIGUSR1)
	return s
}

// patient is for tests that must get RDMA under "tcp", however slow the guests.
const patient = "-wait 1m"

func (s settings) dial() (net.Conn, error) {
	d := sdpnet.Dialer{KeepAlive: s.keepAlive, Options: sdpnet.Options{HandshakeTimeout: s.wait}}
	return d.Dial(s.network, s.address)
}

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
	lc := sdpnet.ListenConfig{KeepAlive: s.keepAlive}
	listen := lc.Listen
	if s.network == "plain" {
		s.network, listen = "tcp", new(net.ListenConfig).Listen
	}
	l, err := listen(context.Background(), s.network, s.address)
	if err != nil {
		return err
	}
	peak := watchPinned()
	go func() {
		for range s.prompts {
			testenv.Say("pinned", peak(), pinned())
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
		if err := errors.Join(exchange(c, 100), c.Close()); err != nil {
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

// many opens connections that all stay open, uses each twice, and closes them.
// Then it waits for its pinned memory to go, and dials once more.
func many(args []string) error {
	s := parse(args)
	peak := watchPinned()
	conns, kinds, why := make([]net.Conn, s.count), map[sdpnet.Transport]int{}, ""
	for i := range conns {
		c, err := s.dial()
		if err != nil {
			return fmt.Errorf("connection %d: %w", i, err)
		}
		conns[i] = c
		kinds[sdpnet.TransportOf(c)]++
		if why == "" {
			why = passedOver(c)
		}
		size := 100
		if i < s.bulk {
			size = 128 << 10
		}
		if err := exchange(c, size); err != nil {
			return fmt.Errorf("connection %d: %w", i, err)
		}
		if (i+1)%progressEvery == 0 {
			testenv.Say("opened", i+1)
		}
	}
	errs := make([]error, len(conns))
	for round, use := range []func(net.Conn) error{func(c net.Conn) error { return exchange(c, 3000) }, net.Conn.Close} {
		var wg sync.WaitGroup
		for i, c := range conns {
			wg.Go(func() { errs[i] = use(c) })
		}
		if wg.Wait(); errors.Join(errs...) != nil {
			return fmt.Errorf("round %d: %w", round, errors.Join(errs...))
		}
	}
	testenv.Say("counts", kinds[sdpnet.RDMA], kinds[sdpnet.TCP], peak())
	testenv.Say("why", why)
	for pinned() > 0 || sdpnet.ReadStats().PinnedBytes > 0 {
		time.Sleep(100 * time.Millisecond)
	}
	<-s.prompts
	c, err := s.dial()
	if err != nil {
		return err
	}
	testenv.Say("again", sdpnet.TransportOf(c))
	return c.Close()
}

// squat serves an RDMA port whose TCP port is someone else's.
func squat(args []string) error {
	s := parse(args)
	cfg := &setup.Config{Log: slog.New(slog.DiscardHandler)}
	if _, err := cm.ListenRDMA(netip.MustParseAddrPort(s.address), false, cfg, squatter{}); err != nil {
		return err
	}
	testenv.Say("listening on", s.address)
	<-s.prompts
	return nil
}

// squatter is a cm.Queue with no TCP socket behind it.
type squatter struct{}

func (squatter) Admit() error    { return nil }
func (squatter) Deliver(cm.Conn) { testenv.Say("outcome delivered") }
func (squatter) Withdraw()       { testenv.Say("outcome nothing") }

func (squatter) Expect(netip.AddrPort, []byte) func() bool {
	return func() bool { return true }
}
