// Package testenv tells tests what the machine offers (an RDMA device, root,
// other programs) and runs the test binary again as a second process.
//
// Of this module it imports only package config, so the tests of any package above
// that one can use it.
//
// These environment variables steer it:
//
//	SDPNET_TEST_RDMA_ADDR     the adapter address to use, instead of the first one found
//	SDPNET_TEST_REQUIRE_RDMA  1: a missing RDMA device fails a test instead of skipping it
//	SDPNET_TEST_EMULATED      1: the machine is emulated, so tests do less work
//	SDPNET_TEST_LONG          1: run the long forms
//	SDPNET_TEST_SEED          the seed of a randomized test to replay
//	SDPNET_TEST_MOVE          eager: streams move at once; random: and then to and fro
//	CI                        true: missing root or a missing program fails a test
package testenv

import (
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"runtime"
	"strconv"
	"strings"
	"testing"
	"time"
)

// Slow reports whether the tests run on an emulated machine.
func Slow() bool { return os.Getenv("SDPNET_TEST_EMULATED") == "1" }

// Long reports whether the long forms of the tests were asked for.
func Long() bool { return os.Getenv("SDPNET_TEST_LONG") == "1" }

// Scale returns normal, or emulated on an emulated machine.
func Scale[T any](normal, emulated T) T {
	if Slow() {
		return emulated
	}
	return normal
}

// Patience is how long a test waits for something that must happen before it
// calls it a hang. It is no measure of speed.
func Patience() time.Duration { return Scale(30*time.Second, 90*time.Second) }

// AwaitFastPaths keeps the dials of this process and its children from falling
// back to TCP only because the machine is busy.
func AwaitFastPaths() {
	if err := os.Setenv("SDPNET_HANDSHAKE_TIMEOUT", Patience().String()); err != nil {
		panic(err)
	}
}

// Seed returns the seed for a randomized test, and whether it is a replay.
// A test that fails prints how to replay it.
func Seed(t testing.TB) (seed uint64, replay bool) {
	t.Helper()
	seed = rand.Uint64()
	if s := os.Getenv("SDPNET_TEST_SEED"); s != "" {
		var err error
		if seed, err = strconv.ParseUint(s, 10, 64); err != nil {
			t.Fatalf("SDPNET_TEST_SEED: %v", err)
		}
		replay = true
	}
	t.Logf("seed: SDPNET_TEST_SEED=%d", seed)
	return seed, replay
}

// Transports runs f in the subtests shm, rdma and tcp. Those that the machine
// cannot run end as in [Host].
func Transports(t *testing.T, f func(t *testing.T, network string)) {
	t.Helper()
	each(t, f, "shm", "rdma", "tcp")
}

// The anchored networks are sdpnet's "tcp", between ends that can move the stream to
// that transport.
const (
	AnchoredSHM  = "anchored-shm"
	AnchoredRDMA = "anchored-rdma"
)

// TransportOf returns the transport that the connections of a test network choose.
func TransportOf(network string) string { return strings.TrimPrefix(network, "anchored-") }

// Anchored reports whether network is one of the anchored networks.
func Anchored(network string) bool { return TransportOf(network) != network }

// AllTransports is [Transports] with the anchored networks too.
func AllTransports(t *testing.T, f func(t *testing.T, network string)) {
	t.Helper()
	each(t, f, "shm", AnchoredSHM, "rdma", AnchoredRDMA, "tcp")
}

// AnchoredTransports runs f on the anchored networks and on tcp.
func AnchoredTransports(t *testing.T, f func(t *testing.T, network string)) {
	t.Helper()
	each(t, f, AnchoredSHM, AnchoredRDMA, "tcp")
}

// FastTransports is [Transports] without tcp.
func FastTransports(t *testing.T, f func(t *testing.T, network string)) {
	t.Helper()
	each(t, f, "shm", "rdma")
}

func each(t *testing.T, f func(t *testing.T, network string), networks ...string) {
	t.Helper()
	for _, network := range networks {
		t.Run(network, func(t *testing.T) {
			Host(t, network)
			f(t, network)
		})
	}
}

// Host returns the IP address on which a test of network listens: an adapter's
// for "rdma", and loopback otherwise. It skips the test where the machine does
// not have that transport.
func Host(t testing.TB, network string) string {
	t.Helper()
	switch TransportOf(network) {
	case "rdma":
		addr, err := rdmaAddr()
		if err == nil {
			return addr
		}
		if os.Getenv("SDPNET_TEST_REQUIRE_RDMA") == "1" {
			t.Fatalf("RDMA is required, but %v", err)
		}
		t.Skipf("needs RDMA: %v", err)
	case "shm", "sdp":
		if runtime.GOOS != "linux" {
			t.Skip("shared memory needs Linux")
		}
	}
	return "127.0.0.1"
}

// Missing skips the test for want of something that CI provides. In CI it
// fails the test.
func Missing(t testing.TB, format string, args ...any) {
	t.Helper()
	why := fmt.Sprintf(format, args...)
	if os.Getenv("CI") == "true" {
		t.Fatalf("%s, which CI must provide", why)
	}
	t.Skip(why)
}

// NeedRoot ends the test as in [Missing] unless it runs as root.
func NeedRoot(t testing.TB, purpose string) {
	t.Helper()
	if os.Geteuid() != 0 {
		Missing(t, "needs root to %s", purpose)
	}
}

// Program returns the path of an installed program, or ends the test as in
// [Missing].
func Program(t testing.TB, name string) string {
	t.Helper()
	path, err := exec.LookPath(name)
	if err != nil {
		Missing(t, "needs the program %s", name)
	}
	return path
}

// Eventually calls check until it returns nil, and fails the test with its
// last error after [Patience].
func Eventually(t testing.TB, check func() error) {
	t.Helper()
	giveUp := time.Now().Add(Patience())
	for pause := time.Millisecond; ; pause = min(2*pause, 100*time.Millisecond) {
		err := check()
		if err == nil {
			return
		}
		if time.Now().After(giveUp) {
			t.Fatalf("after %v: %v", Patience(), err)
		}
		time.Sleep(pause)
	}
}
