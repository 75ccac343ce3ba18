//go:build linux

package main

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"os"
	"sync"
	"time"
)

// What a client of the stalling server can say, in one byte.
const (
	sayPing    = 1 + iota // send this byte back
	sayStall              // stop reading until a release, then count zeros up to sayCount
	sayRelease            // let every stalled connection be read
	sayCount              // send the count
)

func serveStalls(l net.Listener) {
	released := make(chan struct{})
	answer := func(c net.Conn) error {
		for word := []byte{0}; ; {
			if _, err := c.Read(word); err != nil {
				return err
			}
			var err error
			switch word[0] {
			case sayPing:
				_, err = c.Write(word)
			case sayRelease:
				close(released)
			case sayStall:
				<-released
				err = countZeros(c)
			}
			if err != nil {
				return err
			}
		}
	}
	for {
		c, err := l.Accept()
		if err != nil {
			log.Fatal(err)
		}
		go func() {
			defer c.Close()
			_ = answer(c) // the client notices
		}()
	}
}

func countZeros(c net.Conn) error {
	var zeros int64
	for buf := make([]byte, 32<<10); ; {
		n, err := c.Read(buf)
		if err != nil {
			return err
		}
		zeros += int64(bytes.Count(buf[:n], []byte{0}))
		if buf[n-1] == sayCount {
			return binary.Write(c, binary.BigEndian, zeros)
		}
	}
}

// stallFigures uploads on every connection, as far as it can, to a server that
// does not read for j.Time. Then the server reads all of it. With stallToIdle
// the connections rest for as long again, and their shared memory is counted.
func stallFigures(ctx context.Context, j job) (figures, error) {
	var (
		tracked tracker
		dial    = tracked.track(j.dialer())
		conns   = make([]net.Conn, j.Workload.Conns)
	)
	for i := range conns {
		var err error
		if conns[i], err = dial(ctx); err != nil {
			return nil, err
		}
		defer conns[i].Close()
	}
	err := onEach(conns, func(_ int, c net.Conn) error {
		for word := []byte{sayPing}; !tracked.settled(false); time.Sleep(5 * time.Millisecond) {
			if _, err := c.Write(word); err != nil {
				return err
			}
			if _, err := c.Read(word); err != nil {
				return err
			}
		}
		_, err := c.Write([]byte{sayStall})
		return err
	})
	if err != nil {
		return nil, err
	}

	before, end := tracked.traffic(), time.Now().Add(j.Time)
	zeros, sent := make([]byte, 32<<10), make([]int64, len(conns))
	err = onEach(conns, func(i int, c net.Conn) error {
		err := c.SetWriteDeadline(end)
		for err == nil && sent[i] < int64(j.Workload.Size) {
			var n int
			n, err = c.Write(zeros)
			sent[i] += int64(n)
		}
		if err != nil && !errors.Is(err, os.ErrDeadlineExceeded) {
			return err
		}
		return c.SetWriteDeadline(time.Time{})
	})
	if err != nil {
		return nil, err
	}
	time.Sleep(time.Until(end))

	control, err := plainDial("tcp", j.Server.Addr)(ctx)
	if err != nil {
		return nil, err
	}
	defer control.Close()
	if _, err := control.Write([]byte{sayRelease}); err != nil {
		return nil, err
	}
	if err := onEach(conns, func(i int, c net.Conn) error { return expectCount(c, sent[i]) }); err != nil {
		return nil, err
	}

	got := figures{}
	tracked.traffic().minus(before).report(got)
	if j.Workload.Kind == stallToIdle {
		time.Sleep(j.Time)
		resident, err := residentSharedMemory()
		got[sharedMemory] = float64(resident)
		return got, err
	}
	return got, nil
}

func expectCount(c io.ReadWriter, want int64) error {
	if _, err := c.Write([]byte{sayCount}); err != nil {
		return err
	}
	var got int64
	if err := binary.Read(c, binary.BigEndian, &got); err != nil {
		return err
	}
	if got != want {
		return fmt.Errorf("the server read %d bytes of %d", got, want)
	}
	return nil
}

// onEach runs f on all connections at once, and returns the first error.
func onEach(conns []net.Conn, f func(i int, c net.Conn) error) error {
	var (
		running sync.WaitGroup
		once    sync.Once
		first   error
	)
	for i, c := range conns {
		running.Go(func() {
			if err := f(i, c); err != nil {
				once.Do(func() { first = err })
			}
		})
	}
	running.Wait()
	return first
}
