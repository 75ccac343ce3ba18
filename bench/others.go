package main

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"time"

	"github.com/sdpnet/sdpnet/bench/job"
	"github.com/sdpnet/sdpnet/internal/bench"
)

// A tool is another project's benchmark: one program that is both ends.
type tool struct {
	program        string
	server, client string // the arguments
	row            string // the first field of the client's row of results
	column         int
}

// iterations returns how many fill the cell's time, at the given pace, since the tools count them.
func (c cell) iterations(each time.Duration) int {
	return max(int(c.length()/each), 5)
}

// rdmaPace is roughly the time of an operation on a card. -slow 10 suits an emulated one.
func (c cell) rdmaPace() time.Duration {
	return (5*time.Microsecond + time.Duration(c.job.Size/5)) * time.Duration(*slow**slow)
}

func measureUCX(c cell) (float64, error) {
	const latency, rate = 3, 7
	test, column, n := "stream_bw", rate, c.iterations(60*time.Nanosecond+time.Duration(c.job.Size/20))
	if c.job.Kind == job.PingPong {
		test, column, n = "stream_lat", latency, c.iterations(500*time.Nanosecond)
	}
	cores := firstCores()
	v, err := tool{
		"ucx_perftest", fmt.Sprint("-c ", cores[0]),
		fmt.Sprintf("-c %d %s -t %s -f -v -s %d -n %d -w %d", cores[len(cores)-1], *host, test, c.job.Size, n, n/4), strconv.Itoa(n), column,
	}.run(c)
	if column == latency {
		return 2e3 * v, err // µs for half a round trip
	}
	return 1e9 / v, err
}

func measureRstream(c cell) (float64, error) {
	const microsEach = 7 // for one transfer in one direction
	transfers, iterations, scale := c.iterations(c.rdmaPace()), 1, 1e3
	if c.job.Kind == job.PingPong {
		transfers, iterations, scale = 1, transfers, 2e3
	}
	args := fmt.Sprintf("-S %d -C %d -I %d ", c.job.Size, transfers, iterations)
	v, err := tool{"rstream", args + "-b " + *host, args + "-s " + *host, "custom", microsEach}.run(c)
	return scale * v, err
}

func measurePerftest(program string, c cell) (float64, error) {
	const meanMiB, meanOneWay = 3, 5
	size := strconv.Itoa(c.job.Size)
	args := fmt.Sprintf("-F -s %s -n %d ", size, c.iterations(c.rdmaPace()))
	if c.job.Kind == job.PingPong {
		v, err := tool{program, args + "-I 64", args + "-I 64 " + *host, size, meanOneWay}.run(c)
		return 2e3 * v, err
	}
	v, err := tool{program, args + "-N", args + "-N " + *host, size, meanMiB}.run(c)
	return 1e9 * float64(c.job.Size) / (v * (1 << 20)), err
}

// run runs both ends, and returns the number in the tool's row and column.
func (t tool) run(c cell) (float64, error) {
	ctx, cancel := context.WithTimeout(context.Background(), time.Duration(*slow)*time.Minute)
	defer cancel()
	command := func(args string) *exec.Cmd {
		cmd := exec.CommandContext(ctx, t.program, append(strings.Fields(args), "-p", strconv.Itoa(c.port))...)
		cmd.Env = append(os.Environ(), "UCX_TLS=posix,sysv,cma,self")
		return cmd
	}
	server, err := bench.Start(ctx, command(t.server))
	if err != nil {
		return 0, err
	}
	defer server.Kill()
	// The servers do not say when they are ready, and serve only one connection.
	for tries := 0; ; tries++ {
		time.Sleep(time.Duration(*slow) * 30 * time.Millisecond)
		out, err := command(t.client).CombinedOutput()
		for line := range strings.Lines(strings.ReplaceAll(string(out), ",", " ")) {
			if fields := strings.Fields(line); len(fields) > t.column && fields[0] == t.row {
				return strconv.ParseFloat(fields[t.column], 64)
			}
		}
		if tries == 20 {
			return 0, fmt.Errorf("%s gave no result (%w): %s", t.program, err, out)
		}
	}
}
