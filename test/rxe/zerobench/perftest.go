package main

import (
	"fmt"
	"os/exec"
	"strings"

	"github.com/sdpnet/sdpnet/test/rxe/internal/pair"
)

func (c column) perftest(size int) (result, error) {
	if tooLarge, err := exceedsDevice(size); tooLarge || err != nil {
		return result{}, err
	}
	rate, err := pair.Bandwidth(c.program, *host, size, transfers(size))
	return result{rate: rate}, err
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
