package main

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"io"
	"net"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"time"

	"github.com/sdpnet/sdpnet"
	"github.com/sdpnet/sdpnet/test/rxe/internal/pair"
)

// A workload runs between two new processes, through the public API.
type workload struct {
	name    string
	size    int
	batch   int // writes between looks at the clock
	echo    bool
	noDelay bool
}

var (
	pingPong  = workload{name: "64 B ping-pong", size: 64, batch: 64, echo: true, noDelay: true}
	bulk      = workload{name: "64 KiB writes", size: 64 << 10, batch: 16, noDelay: true}
	trickle   = workload{name: "64 B writes", size: 64, batch: 256, noDelay: true}
	coalesced = workload{name: "64 B writes, coalesced", size: 64, batch: 4096}

	workloads = []workload{pingPong, bulk, trickle, coalesced}
)

// A stream's last write starts with this, and is answered with one byte.
const lastWrite = 1

// report is what each process prints at its end.
type report struct {
	Writes  int
	Elapsed time.Duration
	Work    work
}

func (w workload) measure() (float64, error) {
	r, _, err := w.run(false)
	rate := float64(r.Writes) / r.Elapsed.Seconds()
	switch {
	case w.echo:
		return 1e6 / rate, err
	case w == bulk:
		return rate * float64(w.size) / 1e6, err
	}
	return rate, err
}

func (w workload) run(traced bool) (client, server report, err error) {
	ctx, cancel := context.WithTimeout(context.Background(), pair.Patience)
	defer cancel()
	command := func(role string, more ...string) *exec.Cmd {
		args := []string{"-role", role, "-addr", *host, "-time", span.String(), strconv.Itoa(slices.Index(workloads, w)), strconv.FormatBool(traced)}
		cmd := exec.CommandContext(ctx, "/proc/self/exe", append(args, more...)...)
		cmd.Stderr = os.Stderr
		return cmd
	}
	s := command("serve")
	pipe, err := s.StdoutPipe()
	if err == nil {
		err = s.Start()
	}
	if err != nil {
		return client, server, err
	}
	defer func() {
		cancel()
		_ = s.Wait() // a failure leaves it with no report
	}()
	lines := bufio.NewScanner(pipe)
	lines.Scan()
	out, err := command("drive", lines.Text()).Output()
	if err != nil {
		return client, server, err
	}
	lines.Scan()
	err = errors.Join(json.Unmarshal(out, &client), json.Unmarshal(lines.Bytes(), &server))
	return client, server, err
}

// phases runs a warm-up and then the measurement, and prints the report.
func phases(c net.Conn, args []string, phase func(w workload, c net.Conn, buf []byte, d time.Duration) (int, error)) error {
	defer c.Close()
	index, err := strconv.Atoi(args[0])
	if err != nil {
		return err
	}
	w := workloads[index]
	if err := c.(sdpnet.Conn).SetNoDelay(w.noDelay); err != nil {
		return err
	}
	buf := make([]byte, 64<<10)
	m := newMeter(args[1] == "true")
	if _, err := phase(w, c, buf, *span/4); err != nil {
		return err
	}
	before, start := m.read(), time.Now()
	writes, err := phase(w, c, buf, *span)
	if err != nil {
		return err
	}
	elapsed := time.Since(start)
	return json.NewEncoder(os.Stdout).Encode(report{Writes: writes, Elapsed: elapsed, Work: m.read().minus(before)})
}

func serve(args []string) error {
	c, err := pair.AcceptOne(*host, sdpnet.Options{})
	if err != nil {
		return err
	}
	return phases(c, args, answer)
}

func drive(args []string) error {
	c, err := sdpnet.Dial("rdma", args[2])
	if err != nil {
		return err
	}
	return phases(c, args, ask)
}

// ask writes for about d, and returns when the peer has read it all.
func ask(w workload, c net.Conn, buf []byte, d time.Duration) (int, error) {
	buf = buf[:w.size]
	start := time.Now()
	for writes := 1; ; writes++ {
		buf[0] = 0
		last := writes%w.batch == 0 && time.Since(start) >= d
		if last {
			buf[0] = lastWrite
		}
		_, err := c.Write(buf)
		if err == nil && w.echo {
			_, err = io.ReadFull(c, buf)
		} else if err == nil && last {
			_, err = io.ReadFull(c, buf[:1])
		}
		if err != nil || last {
			return writes, err
		}
	}
}

func answer(w workload, c net.Conn, buf []byte, _ time.Duration) (int, error) {
	var total int
	var first byte // of the latest write
	for {
		n, err := c.Read(buf)
		if err == nil && w.echo {
			_, err = c.Write(buf[:n])
		}
		if err != nil {
			return 0, err
		}
		total += n
		if back := (total-1)%w.size + 1; back <= n {
			first = buf[n-back]
		}
		if first == lastWrite && total%w.size == 0 {
			if !w.echo {
				_, err = c.Write(buf[:1])
			}
			return total / w.size, err
		}
	}
}
