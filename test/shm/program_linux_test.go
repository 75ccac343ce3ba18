package shm

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"runtime"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet"
	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/test/testenv"
	"github.com/sdpnet/sdpnet/internal/test/testnet"
)

func TestMain(m *testing.M) {
	testenv.Main(m, map[string]testenv.Role{"cramped": crampedServer, "budget": sayBudget})
}

// converse keeps a connection busy enough for the pollers to run.
func converse(t *testing.T, address string) {
	c, err := sdpnet.Dial("shm", address)
	require.NoError(t, err)
	defer c.Close()
	require.Equal(t, sdpnet.SHM, sdpnet.TransportOf(c))
	for id := range uint32(300) {
		require.NoError(t, testnet.RoundTrip(c, id, 100))
	}
	require.NoError(t, testnet.RoundTrip(c, 0, 1<<20))
}

func listenAndConverse(t *testing.T) {
	l, err := sdpnet.Listen("shm", "127.0.0.1:0")
	require.NoError(t, err)
	defer l.Close()
	go testnet.ServeEcho(l)
	converse(t, l.Addr().String())
	converse(t, l.Addr().String())
}

func TestInsideAndOutsideABubble(t *testing.T) {
	for range 2 {
		synctest.Test(t, listenAndConverse)
		listenAndConverse(t)
	}
}

func TestDialFromABubbleToAListenerOutside(t *testing.T) {
	l := testnet.Listen(t, "shm")
	go testnet.ServeEcho(l)
	kept := testnet.Dial(t, "shm", l.Addr().String())
	synctest.Test(t, func(t *testing.T) { converse(t, l.Addr().String()) })
	require.NoError(t, testnet.RoundTrip(kept, 1, 100))
}

func TestNoGoroutineOutlivesTheLastClose(t *testing.T) {
	listenAndConverse(t)
	stacks := make([]byte, 1<<20)
	testenv.Eventually(t, func() error {
		for stack := range bytes.SplitSeq(stacks[:runtime.Stack(stacks, true)], []byte("\n\n")) {
			if bytes.Contains(stack, []byte("created by github.com/sdpnet/sdpnet")) {
				return fmt.Errorf("a goroutine is left:\n%s", stack)
			}
		}
		return nil
	})
}

// crampedServer serves with 1 GiB of address space to spare, and takes a quarter of that
// for its heap when it is told to.
func crampedServer([]string) error {
	statm, err := os.ReadFile("/proc/self/statm")
	if err != nil {
		return err
	}
	pages, err := strconv.ParseUint(strings.Fields(string(statm))[0], 10, 64)
	if err != nil {
		return err
	}
	limit := pages*uint64(os.Getpagesize()) + 1<<30
	if err := unix.Setrlimit(unix.RLIMIT_AS, &unix.Rlimit{Cur: limit, Max: limit}); err != nil {
		return err
	}
	if left := config.Budget(); left > 1<<30/8 {
		return fmt.Errorf("the budget is %d bytes", left)
	}
	l, err := sdpnet.Listen("shm", "127.0.0.1:0")
	if err != nil {
		return err
	}
	go testnet.ServeEcho(l)
	testenv.Say(l.Addr())
	testenv.Hear()
	heap := make([]byte, 256<<20)
	testenv.Say("alive")
	testenv.Hear()
	runtime.KeepAlive(heap)
	return nil
}

func TestServerLivesUnderAnAddressSpaceLimit(t *testing.T) {
	if testenv.Race || strconv.IntSize == 32 {
		t.Skip("the race detector maps too much, and 32 bits are a limit of their own")
	}
	// The C library would reserve 64 MiB for each thread.
	server := testenv.Spec{Role: "cramped", Env: []string{"MALLOC_ARENA_MAX=1"}}.Start(t)
	address := server.Line()
	var served []net.Conn
	refused := 0
	for i := range byte(40) {
		// Each source address has a trunk of its own, as a client process would.
		d := sdpnet.Dialer{LocalAddr: &net.TCPAddr{IP: net.IPv4(127, 0, 1, i+1)}}
		c, err := d.Dial("shm", address)
		if err != nil {
			require.ErrorContains(t, err, "no memory")
			refused++
			continue
		}
		defer c.Close()
		served = append(served, c)
	}
	require.NotZero(t, refused)
	require.NotEmpty(t, served)
	server.Send()
	server.Expect("alive")
	for _, c := range served {
		require.NoError(t, testnet.RoundTrip(c, 1, 1<<20))
	}
}

func sayBudget([]string) error {
	if _, err := sdpnet.Listen("shm", "127.0.0.1:0"); err != nil {
		testenv.Say(errors.Unwrap(err))
	} else {
		testenv.Say(config.Budget() >> 20)
	}
	_, err := io.Copy(io.Discard, os.Stdin)
	return err
}

func TestBudgetFollowsTheLimitAndCanBeSet(t *testing.T) {
	for setting, want := range map[string]string{
		"GOMEMLIMIT=320MiB":      "20",
		"SDPNET_BUFFER_MIB=1000": "1000",
		"SDPNET_BUFFER_MIB=0":    "0",
		"SDPNET_BUFFER_MIB=much": `SDPNET_BUFFER_MIB is "much": use a whole number of MiB`,
	} {
		testenv.Spec{Role: "budget", Env: []string{setting}}.Start(t).Expect(want)
	}
}
