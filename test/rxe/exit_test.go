//go:build linux

package rxe

import (
	"errors"
	"fmt"
	"io"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet"
	"github.com/sdpnet/sdpnet/internal/test/testenv"
	"github.com/sdpnet/sdpnet/internal/test/testnet"
)

func init() { roles["burst"], roles["collect"] = burst, collect }

// burst moves a stream up, and when prompted it writes and returns from main. Its first
// argument is COUNTxSIZE, the same with "delayed" before it, or "fill".
func burst(args []string) error {
	shape, s := args[0], parse(args[1:])
	var c net.Conn
	var err error
	if s.network == "plain" {
		c, err = net.Dial("tcp", s.address)
	} else if c, err = s.dial(); err == nil {
		err = moveUp(c)
	}
	if err != nil {
		return err
	}
	if _, err := c.Write([]byte{1}); err != nil {
		return err
	}
	if _, err := c.Read(make([]byte, 1)); err != nil {
		return err
	}
	testenv.Say("ready")
	<-s.prompts
	var out testnet.Stream
	defer func() { testenv.Say("wrote", out.Offset) }()
	if shape == "fill" {
		if s.network != "plain" && s.up { // it wants the link's failure behind it
			for sdpnet.InfoOf(c).Sending == sdpnet.RDMA && err == nil {
				err = out.Send(c, 100, 100)
				time.Sleep(200 * time.Millisecond)
			}
		}
		_, failed := testnet.Fill(c, &out)
		return errors.Join(err, failed)
	}
	shape, delayed := strings.CutPrefix(shape, "delayed")
	var count, size int
	if _, err := fmt.Sscanf(shape, "%dx%d", &count, &size); err != nil {
		return err
	}
	if delayed {
		err = c.(sdpnet.Conn).SetNoDelay(false)
	}
	return errors.Join(err, out.Send(c, count*size, size))
}

// collect is the other end of burst. It reads at once, or with -q when it is prompted.
func collect(args []string) error {
	s := parse(args)
	l, err := sdpnet.Listen("tcp", s.address)
	if err != nil {
		return err
	}
	testenv.Say("listening on", l.Addr())
	c, err := l.Accept()
	for b, n := make([]byte, 100), 0; err == nil && (n == 0 || b[n-1] == 0); {
		if n, err = c.Read(b); err == nil {
			_, err = c.Write(b[:n])
		}
	}
	if err != nil {
		return err
	}
	if s.quiet {
		<-s.prompts
	}
	var in testnet.Stream
	if err := in.Drain(c); !errors.Is(err, io.EOF) {
		return fmt.Errorf("after %d bytes: %w", in.Offset, err)
	}
	testenv.Say("received", in.Offset)
	return nil
}

// A delivery is a run of burst, with its run of collect.
type delivery struct{ writer, reader *job }

// deliveries starts one for each shape, on RDMA and on plain TCP, and waits until all are ready.
func deliveries(t *testing.T, writerFlags, readerFlags string, shapes ...string) (all []delivery) {
	one, two := guests(t)
	all = make([]delivery, 2*len(shapes))
	for i := range all {
		all[i].reader = one.start(t, "exec peer collect %s :0", readerFlags)
	}
	for i := range all {
		_, port, err := net.SplitHostPort(all[i].reader.expect("listening on"))
		require.NoError(t, err)
		network := []string{"tcp", "plain"}[i%2]
		all[i].writer = two.start(t, "exec peer burst %s %s %s -net %s %s:%s", shapes[i/2], patient, writerFlags, network, one.addr, port)
	}
	for _, d := range all {
		d.writer.expect("ready")
	}
	return all
}

func (d delivery) check(t *testing.T) {
	d.writer.succeeds()
	assert.Equal(t, d.writer.expect("wrote"), d.reader.expect("received"), d.writer.script)
	d.reader.succeeds()
}

func TestExitRightAfterWrites(t *testing.T) {
	for _, network := range []string{"whole", "dropping RDMA"} {
		t.Run(network, func(t *testing.T) {
			all := deliveries(t, "", "", "10x64", "16x65536", "20000x64", "delayed2x64")
			if network != "whole" {
				drop(t, rocePackets)
			}
			for _, d := range all {
				d.writer.signal("USR1")
			}
			for _, d := range all {
				d.check(t)
			}
		})
	}
}

func TestExitWithBytesStillInTheKernel(t *testing.T) {
	for after, flags := range map[string]string{"a move": "", "a failover": "-up"} {
		t.Run("after "+after, func(t *testing.T) {
			all := deliveries(t, flags, "-q", "fill")
			if flags != "" {
				drop(t, rocePackets)
			}
			for _, d := range all {
				d.writer.signal("USR1")
				d.writer.succeeds()
			}
			time.Sleep(2 * time.Second) // for the reader to find that its link is gone
			for _, d := range all {
				d.reader.signal("USR1")
				d.check(t)
			}
		})
	}
}
