package main

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/sdpnet/sdpnet/bench/job"
)

// A row is one workload under one condition.
type row struct {
	name  string
	title string
	job   job.Job
	lines []line

	mayStay   bool // its bytes may stay on TCP, whatever its table says
	condition condition
	stretch   int           // multiplies -time, for figures that settle slowly
	once      time.Duration // if set, the row has one round, of this length
	program   func(cell, string) []process
	tool      func(*stage) (int64, job.Figures, error) // if set, it is the client
}

// A line compares one figure of a row with a baseline. Less is better in every unit.
type line struct {
	title   string // follows the row's
	unit    string // if not ns/op
	of      way    // if not the library and sdpgo
	against way
	target  float64 // the least gain that is aimed for
	above   float64 // or the most by which the figure may exceed the baseline's
}

// A table is some rows that are shown together. A suite's tables are measured together.
type table struct {
	suite, name string
	mustMove    bool // a measurement fails if most of its bytes stay on TCP
	rows        []row
}

func tcp(target float64) line         { return line{against: plain, target: target} }
func versus(w way, gain float64) line { return line{against: w, target: gain} }

func figure(title, unit string, target float64) line {
	return line{title: title, unit: unit, against: plain, target: target}
}

func load(kind job.Kind, conns, size int) job.Job {
	return job.Job{Kind: kind, Conns: conns, Size: size}
}

func simple(name, title string, j job.Job, lines ...line) row {
	return row{name: name, title: title, job: j, lines: lines}
}

var (
	pingPong    = load(job.PingPong, 1, 64)
	smallWrites = load(job.Writes, 1, 64)
	bulk        = load(job.Writes, 1, 64<<10)
)

var tables = []*table{
	{"shm", "speed", true, []row{
		simple("PingPong/conns=1", "64 B round trip", pingPong, tcp(30), versus(unixSock, 0), versus(ucx, 1), versus(hardware, 0)),
		simple("PingPong/conns=64", "64 B round trips, 64 connections", load(job.PingPong, 64, 64), tcp(15)),
		{name: "PingPong/conns=1000", title: "64 B round trips, 1,000 connections", job: load(job.PingPong, 1000, 64), lines: []line{tcp(8)}, stretch: 4},
		simple("Writes/size=64", "64 B writes", smallWrites, tcp(60), versus(ucx, 1)),
		simple("Writes/size=64K", "64 KiB writes", bulk, tcp(5), versus(unixSock, 0), versus(ucx, 1), versus(hardware, 0)),
		simple("HTTP/conns=1", "net/http, 1 connection", load(job.HTTP, 1, 64), tcp(2.5)),
		simple("HTTP/conns=64", "net/http, 64 connections", load(job.HTTP, 64, 64), tcp(1.7)),
		simple("GRPC/callers=1", "gRPC, 1 caller", load(job.GRPC, 1, 64), tcp(2.3), line{of: hooked, against: library, target: 0.95}),
		simple("GRPC/callers=64", "gRPC, 64 callers", load(job.GRPC, 64, 64), tcp(1.15), line{of: hooked, against: library, target: 0.95}),
		simple("GRPC/size=1M", "gRPC, 1 MiB messages", load(job.GRPC, 1, 1<<20), tcp(1.4)),
	}},
	{"shm", "lengths", false, lengthRows()},
	{"shm", "dials", false, []row{
		{name: "Dial/server=plain", title: "To a plain server", job: visits(1), lines: []line{tcp(0.87)}, condition: plainServer},
		{name: "Dial/client=plain", title: "From a plain client", job: visits(1), lines: []line{tcp(0.87)}, condition: plainClient},
		simple("Dial/network=shm", "On a direct network", visits(1), line{of: shm, against: plain, target: 5}),
	}},
	{"shm", "ordinary", false, ordinaryRows()},
	{"shm", "scarce", false, scarceRows()},
	{"steady", "steady", true, []row{
		steadyRow("Steady/pingpong", "64 B round trip", pingPong),
		steadyRow("Steady/size=64", "64 B writes", smallWrites),
		steadyRow("Steady/size=64K", "64 KiB writes", bulk),
	}},
	{"programs", "programs", true, programRows()},
	{"sdprun", "sdprun", true, sdprunRows()},
	{"rdma", "rdma", true, []row{
		simple("RDMA/pingpong", "64 B round trip", pingPong, tcp(0), versus(rdma, 1/1.15),
			line{of: rdma, against: rstream, target: 1 / 1.5}, line{of: rdma, against: perftest("ib_send_lat")}),
		{name: "RDMA/size=64", title: "64 B writes", job: smallWrites, lines: []line{tcp(0), versus(rdma, 0)}, mayStay: true},
		simple("RDMA/size=64K", "64 KiB writes", bulk, tcp(0), versus(rdma, 0),
			line{of: rdma, against: rstream, target: 1}, line{of: rdma, against: perftest("ib_send_bw"), target: 0.85}),
	}},
	{"hosts", "hosts", false, []row{
		simple("Hosts/pingpong", "64 B round trip", pingPong, tcp(0), versus(rdma, 1/1.15)),
		simple("Hosts/size=64", "64 B writes", smallWrites, tcp(0.9), versus(rdma, 0)),
		simple("Hosts/size=64K", "64 KiB writes", bulk, tcp(0), versus(rdma, 0)),
	}},
	{"zerocopy", "zerocopy", true, zeroCopyRows()},
}

func visits(trips int) job.Job { return job.Job{Kind: job.Visits, Conns: 1, Size: 64, Count: trips} }

func lengthRows() (rows []row) {
	add := func(fresh bool, trips, kilobytes []int, targets map[string]float64) {
		first := len(rows)
		for _, n := range trips {
			rows = append(rows, simple(fmt.Sprint("trips=", n), fmt.Sprint("Round trips: ", n), visits(n)))
		}
		for _, kB := range kilobytes {
			size := min(kB, 20)
			j := job.Job{Kind: job.Deliveries, Conns: 1, Size: 1000 * size, Count: kB / size}
			rows = append(rows, simple(fmt.Sprint("kB=", kB), fmt.Sprint("Upload: ", kB, " kB"), j))
		}
		for i := first; i < len(rows); i++ {
			r := &rows[i]
			r.lines, r.job.Fresh = []line{tcp(max(targets[r.name], 0.85))}, fresh
			if fresh {
				r.name, r.title = "NewProcess/"+r.name, r.title+", in a new process"
			} else {
				r.name = "Length/" + r.name
			}
		}
	}
	add(false, []int{1, 3, 10, 20, 50, 100, 300, 1000}, []int{1, 10, 60, 200, 1000, 10000},
		map[string]float64{"trips=1": 0.87, "trips=10": 0.9, "trips=20": 0.9, "trips=50": 1.5, "trips=100": 2.5, "kB=200": 0.9})
	add(true, []int{1, 10, 50, 200, 1000}, []int{1, 200, 1000, 10000}, nil)
	return rows
}

func ordinaryRows() []row {
	paced := func(name, title string, kind job.Kind, conns, perSecond int) row {
		j := job.Job{Kind: kind, Conns: conns, Size: 64, Interval: time.Second / time.Duration(perSecond)}
		return simple(name, title, j, figure("median", "p50-ns", 1), figure("CPU for each", "cpu-ns/op", 1))
	}
	computing := paced("Computing", "2,000/s beside 2 computing goroutines", job.Random, 16, 2000)
	computing.job.Computing, computing.stretch, computing.lines = 2, 6, []line{figure("p99", "p99-ns", 0.9)}
	return []row{
		simple("Commit/size=64", "Group commit, 64 B writes", load(job.Commit, 1, 64), tcp(1)),
		simple("Commit/size=64K", "Group commit, 64 KiB writes", load(job.Commit, 1, 64<<10), tcp(1)),
		simple("SlowReader", "32 KiB writes to a slow reader", load(job.SlowReader, 1, 32<<10), tcp(1), figure("writer's CPU", "client-cpu-ns/op", 0)),
		paced("Paced", "A round trip each millisecond", job.Paced, 1, 1000),
		paced("Random/rate=5000", "5,000/s at random", job.Random, 16, 5000),
		paced("Random/rate=50000", "50,000/s at random", job.Random, 16, 50000),
		computing,
		{name: "Processes", title: "500 client processes, over their first 10 s", job: load(job.Processes, 500, 64), lines: []line{tcp(1)}, once: 10 * time.Second},
		{
			name: "Memory", title: "10,000 connections that echo 64 B", once: 10 * time.Second,
			job:   job.Job{Kind: job.PingPong, Conns: 10000, Size: 64, Weigh: true},
			lines: []line{{title: "memory for each", unit: "B/conn", against: plain, above: 16 << 10}},
		},
	}
}

func scarceRows() []row {
	rows := []row{{name: "OneCore/pingpong", title: "Both on one core: round trip", job: pingPong, lines: []line{tcp(3)}, condition: oneCore}}
	for _, c := range []row{
		{name: "OneProc", title: "GOMAXPROCS=1", condition: oneProc},
		{name: "Quota", title: "Half a core", condition: quota, stretch: 2},
		{name: "Crowded", title: "All cores taken", condition: crowded},
	} {
		for _, r := range []row{
			simple("pingpong", "round trip", pingPong, tcp(1)),
			simple("conns=64", "64 connections", load(job.PingPong, 64, 64), tcp(1)),
			simple("size=64K", "64 KiB writes", bulk, tcp(1)),
			simple("http", "net/http", load(job.HTTP, 1, 64), tcp(1)),
		} {
			r.name, r.title, r.condition, r.stretch = c.name+"/"+r.name, c.title+": "+r.title, c.condition, c.stretch
			rows = append(rows, r)
		}
	}
	beside := simple("Beside", "Beside a busy connection", load(job.Beside, 1, 64),
		figure("a timer's lateness, p99", "timer-p99-ns", 0), figure("a TCP round trip", "p50-ns", 0))
	alone := beside
	alone.name, alone.title, alone.condition = "OneProc/beside", "GOMAXPROCS=1, beside one", oneProc
	return append(rows, beside, alone)
}

func steadyRow(name, title string, j job.Job) row {
	return simple(name, title, j, versus(released, 0.95),
		line{title: "allocations", unit: "allocs/op", against: released}, line{title: "system calls", unit: "syscalls/op", against: released})
}

func zeroCopyRows() (rows []row) {
	copying := way{name: "copy", title: "copying", build: "lib", network: "rdma", env: []string{"SDPNET_ZEROCOPY=off"}}
	for _, kiB := range []int{64, 1024, 4096} {
		r := simple(fmt.Sprint("ZeroCopy/KiB=", kiB), fmt.Sprint(kiB, " KiB"), load(job.Writes, 1, kiB<<10))
		for _, mode := range []string{"read", "write"} {
			heap := way{name: mode + "-heap", build: "lib", network: "rdma", zeroCopy: mode}
			pinned := heap
			pinned.name, pinned.buffers = mode, true
			r.lines = append(r.lines, line{title: mode + ", heap", of: heap, against: copying},
				line{title: mode, of: pinned, against: copying}, line{title: mode, of: pinned, against: perftest("ib_" + mode + "_bw")})
		}
		rows = append(rows, r)
	}
	return rows
}

// allLines returns r's lines, and one for each release in -release.
func (r row) allLines() []line {
	lines := slices.Clone(r.lines)
	for commit := range strings.FieldsFuncSeq(*releases, func(c rune) bool { return c == ',' }) {
		if r.program == nil {
			lines = append(lines, line{title: lines[0].title, unit: lines[0].unit, of: lines[0].of, against: release(commit)})
		}
	}
	return lines
}

// subjects returns the ways that l sets against its baseline. A real program
// does not import the library.
func (r row) subjects(l line) []way {
	switch {
	case l.of.name != "":
		return []way{l.of}
	case r.program != nil:
		return []way{hooked}
	}
	return []way{library, hooked}
}
