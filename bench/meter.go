package main

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/bench/job"
	"github.com/sdpnet/sdpnet/internal/bench"
	"github.com/sdpnet/sdpnet/internal/status"
)

// A meter watches the processes of a stage from outside, so it is alike for every way.
type meter struct {
	*stage
	client *bench.Peer

	warming time.Time // when the warm-up was first asked about
	last    traffic   // at the latest such time

	counters []int       // of system calls, for each thread
	used     job.Figures // after begin the totals, and after end their growth
	bytes    traffic     // likewise
	memory   float64
}

// traffic counts bytes, as the library reports them to sdpcat ls.
type traffic struct{ fast, all float64 }

func (t traffic) since(u traffic) traffic { return traffic{t.fast - u.fast, t.all - u.all} }

// traffic counts at the servers, which outlive every connection, or at the client
// if they are on another host.
func (m *meter) traffic() (t traffic, err error) {
	if !m.cell.way.ours() {
		return t, nil
	}
	listed, err := status.List(m.ctx)
	for _, p := range listed {
		if slices.ContainsFunc(m.peers[:max(len(m.peers)-1, 1)], func(peer *bench.Peer) bool { return peer.PID() == p.PID }) {
			t.fast += float64(p.Bytes.SHM + p.Bytes.RDMA)
			t.all += float64(p.Bytes.SHM + p.Bytes.RDMA + p.Bytes.TCP)
		}
	}
	return t, err
}

// warm reports whether the streams have moved, or have had their time to. The first
// release counts nothing, and has no moves to wait for.
func (m *meter) warm() (bool, error) {
	if m.warming.IsZero() {
		m.warming = time.Now()
	}
	now, err := m.traffic()
	lately := now.since(m.last)
	m.last = now
	patience := max(time.Duration(*slow)*time.Second, 2*m.cell.length(), time.Duration(min(m.cell.job.Conns, 1000))*5*time.Millisecond)
	if now.all == 0 && m.cell.way.build == firstRelease || !m.cell.way.ours() || lately.fast > 0.98*lately.all || time.Since(m.warming) > patience {
		return true, err
	}
	time.Sleep(20 * time.Millisecond)
	return false, err
}

// begin and end ask for the traffic, which is much work for the processes, outside
// the time in which they count that work.
func (m *meter) begin(r job.Report) (err error) {
	if m.bytes, err = m.traffic(); err != nil {
		return err
	}
	for _, p := range m.peers {
		if m.cell.table.suite == "steady" {
			err = errors.Join(err, m.countSyscalls(p.PID()))
		}
	}
	return errors.Join(err, m.lap(r))
}

func (m *meter) end(r job.Report) error {
	err := m.lap(r)
	for _, p := range m.peers {
		if m.cell.job.Weigh {
			size, sizeErr := memoryOf(p.PID())
			m.memory, err = m.memory+size, errors.Join(err, sizeErr)
		}
	}
	now, trafficErr := m.traffic()
	m.bytes = now.since(m.bytes)
	return errors.Join(err, trafficErr)
}

// lap replaces m.used with the totals less m.used.
func (m *meter) lap(client job.Report) error {
	now := job.Figures{"allocs/op": float64(client.Allocs)}
	for _, p := range m.workers {
		var r job.Report
		if err := errors.Join(p.Send(client.Step), p.Receive(&r)); err != nil {
			return err
		}
		now["allocs/op"] += float64(r.Allocs)
	}
	for _, p := range m.peers {
		used, err := bench.CPUTime(p.PID())
		if err != nil {
			return p.Explain(err)
		}
		now["cpu-ns/op"] += float64(used)
		if p == m.client {
			now["client-cpu-ns/op"] = float64(used)
		}
	}
	for _, fd := range m.counters {
		var count [8]byte
		if _, err := unix.Read(fd, count[:]); err != nil {
			return err
		}
		now["syscalls/op"] += float64(binary.NativeEndian.Uint64(count[:]))
	}
	for unit, before := range m.used {
		now[unit] -= before
	}
	m.used = now
	return nil
}

func (m *meter) figures(ops int64) (job.Figures, error) {
	got, j := job.Figures{}, m.cell.job
	// These would leave out the work of other processes, or be that of another connection.
	if !j.Fresh && j.Kind != job.Processes && j.Kind != job.Beside {
		for unit, total := range m.used {
			got[unit] = total / float64(ops)
		}
	}
	if m.cell.row.program != nil {
		delete(got, "allocs/op")
	}
	if m.memory > 0 {
		got["B/conn"] = m.memory / float64(j.Conns)
	}
	if !m.cell.way.ours() || m.cell.way.build == firstRelease {
		return got, nil
	}
	// The library does not count a connection that it has left to package net.
	share := m.bytes.fast / max(m.bytes.all, float64(ops)*float64(j.Size*max(j.Count, 1)))
	got["fast-%"] = 100 * share
	return got, m.cell.checkPath(got)
}

// checkPath fails a measurement that is not of the fast path.
func (c cell) checkPath(got job.Figures) error {
	if c.way.ours() && c.table.mustMove && !c.mayStay && got["fast-%"] < 50 {
		return fmt.Errorf("only %.0f%% of the bytes took the fast path", got["fast-%"])
	}
	return nil
}

// countSyscalls counts those of a process's threads, and of the threads that they start.
func (m *meter) countSyscalls(pid int) error {
	text, err := os.ReadFile("/sys/kernel/tracing/events/raw_syscalls/sys_enter/id")
	if err != nil {
		return fmt.Errorf("counting system calls needs root, and tracefs: %w", err)
	}
	id, _ := strconv.ParseUint(strings.TrimSpace(string(text)), 10, 64)
	attr := unix.PerfEventAttr{Type: unix.PERF_TYPE_TRACEPOINT, Size: unix.PERF_ATTR_SIZE_VER1, Config: id, Bits: unix.PerfBitInherit}
	threads, err := os.ReadDir(fmt.Sprintf("/proc/%d/task", pid))
	for _, thread := range threads {
		tid, _ := strconv.Atoi(thread.Name())
		fd, err := unix.PerfEventOpen(&attr, tid, -1, -1, unix.PERF_FLAG_FD_CLOEXEC)
		if err != nil {
			return os.NewSyscallError("perf_event_open", err)
		}
		m.counters = append(m.counters, fd)
	}
	return err
}

func (m *meter) close() {
	for _, fd := range m.counters {
		unix.Close(fd)
	}
}

var privateOrShared = regexp.MustCompile(`Pss_(?:Anon|Shmem): +(\d+) kB`)

// memoryOf returns a process's heap and stacks, and its part of shared memory.
func memoryOf(pid int) (size float64, err error) {
	text, err := os.ReadFile(fmt.Sprintf("/proc/%d/smaps_rollup", pid))
	for _, match := range privateOrShared.FindAllSubmatch(text, -1) {
		kiB, _ := strconv.ParseFloat(string(match[1]), 64)
		size += kiB * 1024
	}
	return size, err
}
