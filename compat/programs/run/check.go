//go:build linux

package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/sdpnet/sdpnet/internal/status"
)

// check has sdpgo's build of p do its work, and sees that the bytes took the
// fast path in every process.
func check(p program) error {
	return with(p, hooked, func(s *site) error {
		var err error
		if s.orders != nil {
			if _, err = s.do(p.check); err == nil {
				fmt.Printf("%s: %d right answers to %s\n", p.name, p.check.Callers*p.check.Count, p.check.Operation)
			}
		}
		err = errors.Join(err, meet(p.name+".worked"))

		payload := uint64(p.check.Callers * p.check.Count * p.check.Size)
		traffic, trafficErr := s.traffic()
		for i, t := range traffic {
			name := s.processes[i].name
			fmt.Printf("%s: %-11s %9d bytes on rdma, %9d on shm, %7d on tcp\n", p.name, name, t.RDMA, t.SHM, t.TCP)
			path, fast := "shm", t.SHM
			if *guest != 0 {
				path, fast = "rdma", t.RDMA
			}
			if fast < payload/2 {
				err = errors.Join(err, fmt.Errorf("%s has less than half of the payload of %d bytes on %v", name, payload, path))
			}
		}
		return errors.Join(err, trafficErr, meet(p.name+".counted"))
	})
}

// meet waits until the other guest, if there is one, has come as far.
func meet(point string) error {
	if *guest == 0 {
		return nil
	}
	file := func(guest int) string { return filepath.Join(os.Getenv("OUT"), fmt.Sprint(point, guest)) }
	if err := os.WriteFile(file(*guest), nil, 0o666); err != nil {
		return err
	}
	return await(func() error {
		_, err := os.Stat(file(3 - *guest))
		return err
	})
}

// traffic returns the bytes that each process has sent and received on each path,
// over its connections to other programs of ours.
func (s *site) traffic() ([]status.PathTotals, error) {
	listed, err := status.List(context.Background())
	traffic := make([]status.PathTotals, len(s.processes))
	for i, p := range s.processes {
		for _, report := range listed {
			if report.PID == p.Process.Pid {
				traffic[i] = report.Bytes
			}
		}
	}
	return traffic, err
}
