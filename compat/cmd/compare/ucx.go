//go:build linux

package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/sdpnet/sdpnet/internal/bench"
)

const (
	ucxProgram    = "ucx_perftest"
	ucxTransports = "UCX_TLS=posix,sysv,cma,self"
)

// measureUCX runs the nearest thing to w that ucx_perftest has.
func measureUCX(ctx context.Context, w workload, d time.Duration) (figures, error) {
	if _, err := exec.LookPath(ucxProgram); err != nil {
		return nil, unavailable{errors.New(ucxProgram + " is not installed (apt-get install ucx-utils)")}
	}
	// It counts iterations, not time, so go by its usual pace.
	test, each := "stream_bw", 60*time.Nanosecond+time.Duration(w.Size/20)
	if w.Kind == pingPong {
		test, each = "stream_lat", 500*time.Nanosecond
	}
	iterations := max(int(d/each), 1000)

	l, err := net.Listen("tcp4", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	port := l.Addr().(*net.TCPAddr).Port
	l.Close()

	cores, err := firstCores()
	if err != nil {
		return nil, err
	}
	command := func(core int, args ...string) *exec.Cmd {
		cmd := exec.Command(ucxProgram, append(args, "-p", strconv.Itoa(port), "-c", strconv.Itoa(core))...)
		cmd.Env = append(os.Environ(), ucxTransports)
		return cmd
	}
	server, err := bench.Start(ctx, command(cores[0]))
	if err != nil {
		return nil, err
	}
	defer server.Kill()
	if err := awaitListener(ctx, port); err != nil {
		return nil, server.Explain(err)
	}

	var out strings.Builder
	cmd := command(cores[1], "127.0.0.1", "-t", test, "-f", "-v",
		"-s", strconv.Itoa(w.Size), "-n", strconv.Itoa(iterations), "-w", strconv.Itoa(iterations/4))
	cmd.Stdout, cmd.Stderr = &out, &out
	client, err := bench.Start(ctx, cmd)
	if err == nil {
		err = client.Stop()
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w: %s", ucxProgram, err, &out)
	}
	perSecond, err := parseUCX(out.String(), w.Kind)
	return rateFigures(perSecond, w.Size), err
}

// awaitListener waits until something listens on an IPv4 port. It cannot dial
// to find out, as ucx_perftest serves one connection only.
func awaitListener(ctx context.Context, port int) error {
	entry := fmt.Sprintf(":%04X 00000000:0000 0A ", port)
	for ctx.Err() == nil {
		table, err := os.ReadFile("/proc/net/tcp")
		if err != nil || strings.Contains(string(table), entry) {
			return err
		}
		time.Sleep(5 * time.Millisecond)
	}
	return context.Cause(ctx)
}

// parseUCX returns the operations a second in ucx_perftest's CSV output.
func parseUCX(out string, kind workloadKind) (float64, error) {
	column := "overall_mr"
	if kind == pingPong {
		column = "overall_lat"
	}
	var (
		header []string
		value  float64
	)
	for line := range strings.Lines(out) {
		fields := strings.Split(strings.TrimSpace(line), ",")
		if i := slices.Index(header, column); i >= 0 && len(fields) == len(header) {
			value, _ = strconv.ParseFloat(fields[i], 64) // zero is refused below
		} else if slices.Contains(fields, column) {
			header = fields
		}
	}
	if !(value > 0) {
		return 0, fmt.Errorf("no %s in the output of %s: %q", column, ucxProgram, out)
	}
	if kind == pingPong {
		return 1e6 / (2 * value), nil // its latency is half a round trip, in µs
	}
	return value, nil
}
