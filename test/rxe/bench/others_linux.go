package main

import (
	"strconv"

	"github.com/sdpnet/sdpnet/test/rxe/internal/pair"
)

func times(n int) string { return strconv.Itoa(n * *scale) }

// rstream returns its µs for one transfer in one direction.
func rstream(size, transfers, iterations string) (float64, error) {
	return pair.Tool{
		Program: "rstream", Row: "custom",
		Common: []string{"-S", size, "-C", transfers, "-I", iterations},
		Server: []string{"-b", *host}, Client: []string{"-s", *host},
	}.Measure(pair.LastColumn)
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
	micros, err := pair.Tool{
		Program: "ib_send_lat", Row: "64",
		Common: []string{"-F", "-s", "64", "-I", "64", "-n", times(4000)}, Client: []string{*host},
	}.Measure(meanOneWay)
	return 2 * micros, err
}

func verbsRate() (float64, error) { return pair.Bandwidth("ib_send_bw", *host, 64<<10, 1000**scale) }
