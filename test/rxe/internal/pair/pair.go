// Package pair runs both ends of other projects' RDMA benchmarks.
package pair

import (
	"context"
	"fmt"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"time"
)

// Patience bounds one measurement.
const Patience = 2 * time.Minute

// A Tool is another project's benchmark: one program that is both ends.
type Tool struct {
	Program                string
	Common, Server, Client []string // arguments
	// Row is the first field of the client's row of results.
	Row string
}

// LastColumn is for [Tool.Measure].
const LastColumn = -1

var lastPort = 18000

// Measure runs both ends on a fresh port, and returns a column of the results.
func (t Tool) Measure(column int) (float64, error) {
	fields, err := t.run()
	if err != nil {
		return 0, err
	}
	if column == LastColumn {
		column = len(fields) - 1
	}
	if column >= len(fields) {
		return 0, fmt.Errorf("no column %d in %q", column, fields)
	}
	return strconv.ParseFloat(fields[column], 64)
}

func (t Tool) run() ([]string, error) {
	ctx, cancel := context.WithTimeout(context.Background(), Patience)
	defer cancel()
	lastPort++
	command := func(own []string) *exec.Cmd {
		return exec.CommandContext(ctx, t.Program, slices.Concat(t.Common, []string{"-p", strconv.Itoa(lastPort)}, own)...)
	}
	server := command(t.Server)
	if err := server.Start(); err != nil {
		return nil, err
	}
	defer func() {
		cancel()
		_ = server.Wait() // the client has the results
	}()
	// The servers do not say when they are ready.
	for tries := 0; ; tries++ {
		time.Sleep(150 * time.Millisecond)
		out, err := command(t.Client).CombinedOutput()
		for line := range strings.Lines(string(out)) {
			if fields := strings.Fields(line); len(fields) > 4 && fields[0] == t.Row {
				return fields, nil
			}
		}
		if ctx.Err() != nil || tries == 20 {
			return nil, fmt.Errorf("%s gave no result (%w): %s", t.Program, err, out)
		}
	}
}

// Bandwidth returns the mean MB/s of one of perftest's ib_*_bw programs, with
// its default queue depth.
func Bandwidth(program, host string, size, count int) (float64, error) {
	const meanMiB = 3
	bytes := strconv.Itoa(size)
	rate, err := Tool{
		Program: program, Row: bytes,
		Common: []string{"-F", "-N", "-s", bytes, "-n", strconv.Itoa(count)}, Client: []string{host},
	}.Measure(meanMiB)
	return rate * (1 << 20) / 1e6, err
}
