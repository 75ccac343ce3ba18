package main

import (
	"context"
	"fmt"
	"os/exec"
	"strconv"
	"strings"
	"time"
)

// patience bounds every program that is started.
const patience = 2 * time.Minute

var nextPort = 18000

// runPair runs a program's server and client on a fresh port, and returns the
// fields of the client's last row of results, which starts with first.
func runPair(first, program string, common, server, client []string) ([]string, error) {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	nextPort++
	common = append(common, "-p", strconv.Itoa(nextPort))
	s := exec.CommandContext(ctx, program, append(common, server...)...)
	if err := s.Start(); err != nil {
		return nil, err
	}
	defer func() {
		cancel()
		_ = s.Wait() // the client has the results
	}()
	// The servers do not say when they are ready.
	for tries := 0; ; tries++ {
		time.Sleep(150 * time.Millisecond)
		out, err := exec.CommandContext(ctx, program, append(common, client...)...).CombinedOutput()
		for line := range strings.Lines(string(out)) {
			if fields := strings.Fields(line); len(fields) > 4 && fields[0] == first {
				return fields, nil
			}
		}
		if ctx.Err() != nil || tries == 20 {
			return nil, fmt.Errorf("%s gave no result (%w): %s", program, err, out)
		}
	}
}

func column(fields []string, err error, index int, factor float64) (float64, error) {
	if err != nil {
		return 0, err
	}
	if index >= len(fields) {
		return 0, fmt.Errorf("no column %d in %q", index, fields)
	}
	v, err := strconv.ParseFloat(fields[index], 64)
	return v * factor, err
}

func times(n int) string { return strconv.Itoa(n * *scale) }

// rstream returns its µs for one transfer in one direction.
func rstream(size, transfers, iterations string) (float64, error) {
	fields, err := runPair("custom", "rstream", []string{"-S", size, "-C", transfers, "-I", iterations}, []string{"-b", *host}, []string{"-s", *host})
	return column(fields, err, len(fields)-1, 1)
}

func rstreamLatency() (float64, error) {
	micros, err := rstream("64", "1", times(4000))
	return 2 * micros, err
}

func rstreamRate() (float64, error) {
	micros, err := rstream("65536", times(500), "1")
	return 65536 / micros, err
}

func verbsLatency() (float64, error) {
	const meanOneWay = 5
	fields, err := runPair("64", "ib_send_lat", []string{"-F", "-s", "64", "-I", "64", "-n", times(4000)}, nil, []string{*host})
	return column(fields, err, meanOneWay, 2)
}

func verbsRate() (float64, error) {
	const meanMiB = 3
	fields, err := runPair("65536", "ib_send_bw", []string{"-F", "-N", "-s", "65536", "-n", times(1000)}, nil, []string{*host})
	return column(fields, err, meanMiB, 1<<20/1e6)
}
