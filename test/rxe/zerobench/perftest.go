package main

import (
	"context"
	"fmt"
	"os/exec"
	"strconv"
	"strings"
	"time"
)

var nextPort = 18500

// perftest runs the column's program with its default queue depth.
func (c column) perftest(size int) (result, error) {
	if tooLarge, err := exceedsDevice(size); tooLarge || err != nil {
		return result{}, err
	}
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	nextPort++
	args := []string{"-F", "-N", "-s", strconv.Itoa(size), "-n", strconv.Itoa(transfers(size)), "-p", strconv.Itoa(nextPort)}
	server := exec.CommandContext(ctx, c.program, args...)
	if err := server.Start(); err != nil {
		return result{}, err
	}
	defer func() {
		cancel()
		_ = server.Wait() // the client has the results
	}()
	// The server does not say when it is ready.
	for tries := 0; ; tries++ {
		time.Sleep(100 * time.Millisecond)
		out, err := exec.CommandContext(ctx, c.program, append(args, *host)...).CombinedOutput()
		for line := range strings.Lines(string(out)) {
			const meanMiB = 3
			if fields := strings.Fields(line); len(fields) > meanMiB && fields[0] == strconv.Itoa(size) {
				rate, err := strconv.ParseFloat(fields[meanMiB], 64)
				return result{rate: rate * (1 << 20) / 1e6}, err
			}
		}
		if ctx.Err() != nil || tries == 20 {
			return result{}, fmt.Errorf("no result (%w): %s", err, out)
		}
	}
}

// exceedsDevice reports whether one request of the first device cannot be that
// large. perftest does not split them.
func exceedsDevice(size int) (bool, error) {
	if size <= 1<<20 {
		return false, nil
	}
	out, err := exec.Command("ibv_devinfo", "-v").Output()
	if err != nil {
		return false, err
	}
	_, rest, _ := strings.Cut(string(out), "max_msg_sz:")
	var limit int64
	_, err = fmt.Sscan(rest, &limit)
	return int64(size) > limit, err
}
