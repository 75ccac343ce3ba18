//go:build linux

package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/bench"
)

const (
	// ringSize fits the second-level cache of current processors.
	ringSize = 256 << 10

	// segmentFD is where both children find the segment.
	segmentFD = 3
)

// A segment is the memory that the two processes share to find the hardware's
// limits. Both sides spin without pause, and nothing is checked or framed.
type segment struct {
	ball    atomic.Uint64 // odd from the client, even from the server
	_       [120]byte
	written atomic.Uint64 // bytes that the client has put in the ring
	_       [120]byte
	read    atomic.Uint64 // bytes that the server has taken out
	_       [120]byte
	spoilt  atomic.Bool // the server took out a wrong message
	_       [4096 - 3*128 - 4]byte
	ring    [ringSize]byte
}

func newSegmentFile() (*os.File, error) {
	fd, err := unix.MemfdCreate("compare", unix.MFD_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("memfd_create", err)
	}
	f := os.NewFile(uintptr(fd), "segment")
	if err := f.Truncate(int64(unsafe.Sizeof(segment{}))); err != nil {
		f.Close()
		return nil, err
	}
	return f, nil
}

func mapSegment(w workload) (*segment, error) {
	if ringSize%w.Size != 0 {
		return nil, fmt.Errorf("messages of %d bytes do not fill the ring evenly", w.Size)
	}
	b, err := unix.Mmap(segmentFD, 0, int(unsafe.Sizeof(segment{})),
		unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|unix.MAP_POPULATE)
	if err != nil {
		return nil, os.NewSyscallError("mmap", err)
	}
	return (*segment)(unsafe.Pointer(&b[0])), nil
}

func startHardwareServer(w workload) error {
	s, err := mapSegment(w)
	if err != nil {
		return err
	}
	if w.Kind == pingPong {
		go s.returnBalls()
	} else {
		go s.drain(w.Size)
	}
	return nil
}

func (s *segment) returnBalls() {
	for n := uint64(1); ; n += 2 {
		for s.ball.Load() != n {
		}
		s.ball.Store(n + 1)
	}
}

func (s *segment) drain(size int) {
	buf, want := make([]byte, size), bench.Message(size)
	for at := uint64(0); ; {
		for s.written.Load() == at {
		}
		copy(buf, s.ring[at%ringSize:])
		if !bytes.Equal(buf[size-1:], want[size-1:]) {
			s.spoilt.Store(true)
		}
		at += uint64(size)
		s.read.Store(at)
	}
}

// hardwareRate counts the round trips of one cache line, or the messages that
// can be copied into a ring and out of it.
func hardwareRate(ctx context.Context, w workload, window bench.Window) (bench.Result, error) {
	s, err := mapSegment(w)
	if err != nil {
		return bench.Result{}, err
	}
	var at uint64
	if w.Kind == pingPong {
		return window.Rate(ctx, func() error {
			s.ball.Store(at + 1)
			for at += 2; s.ball.Load() != at; {
			}
			return nil
		})
	}
	msg := bench.Message(w.Size)
	r, err := window.Rate(ctx, func() error {
		for at-s.read.Load() == ringSize {
		}
		at += uint64(copy(s.ring[at%ringSize:], msg))
		s.written.Store(at)
		return nil
	})
	for s.read.Load() != at {
	}
	if s.spoilt.Load() {
		return bench.Result{}, errors.New("the ring delivered a wrong message")
	}
	return r, err
}
