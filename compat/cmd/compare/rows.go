//go:build linux

package main

import (
	"fmt"
	"slices"
	"time"

	"github.com/sdpnet/sdpnet/internal/bench"
)

// A contender is one way to carry a workload.
type contender string

const (
	shm      contender = "shm"  // this library, with default settings
	tcp      contender = "tcp"  // package net over loopback
	unixSock contender = "unix" // package net over a Unix socket
	ucx      contender = "ucx"  // ucx_perftest
	hardware contender = "hw"   // bare shared memory, with no protocol
	none     contender = "none" // client and server in one process, over a buffer with a lock
)

// contenders is all of them, in the order of the tables' columns.
var contenders = []contender{shm, tcp, unixSock, ucx, hardware, none}

type workloadKind string

const (
	pingPong    workloadKind = "pingpong"
	stream      workloadKind = "stream"
	groupCommit workloadKind = "commit"      // a stream whose reader works after each large Read
	slowReader  workloadKind = "slow-reader" // a stream whose reader works for each byte
	httpGet     workloadKind = "http"
	grpcCall    workloadKind = "grpc"
	churn       workloadKind = "dial"
	firstDial   workloadKind = "first-dial"
	dialOnly    workloadKind = "dial-only"
	paced       workloadKind = "paced"
	random      workloadKind = "random"
	beside      workloadKind = "beside"
	processes   workloadKind = "processes"
	stalled     workloadKind = "stalled"
	stallToIdle workloadKind = "stall-to-idle"
)

// ends says how the contender shm uses the library.
type ends int

const (
	bothOurs    ends = iota // on the network "tcp"
	plainServer             // the server uses package net
	plainClient             // the client does
	direct                  // both are ours, on the network "shm"
)

type workload struct {
	Kind      workloadKind
	Conns     int           // connections, client processes, or callers on gRPC's one connection
	Size      int           // bytes in a message, or in a stalled upload
	Interval  time.Duration // between the requests of all connections together, if they are paced
	Computing int           // goroutines in the server that only compute
	Ends      ends
}

// A condition is what the two processes have to put up with.
type condition int

const (
	unhindered  condition = iota
	oneCore               // both are bound to the same core
	oneProc               // GOMAXPROCS=1 in both
	quota                 // both share a cgroup with half a core
	crowded               // twice as many busy processes as cores run beside them
	smallServer           // the server is in a cgroup with memoryLimit
)

// A figure is one of the values that a measurement reports.
type figure string

const (
	rate         figure = "rate"      // operations a second
	meanTime     figure = "mean"      // the inverse of rate
	bandwidth    figure = "bandwidth" // rate times size
	medianTime   figure = "median"
	p99Time      figure = "p99"
	cpuTime      figure = "cpu"        // of both processes, for each operation
	clientCores  figure = "client-cpu" // the client's share of a core
	timerMedian  figure = "timer-median"
	timerP99     figure = "timer-p99"
	serverPeak   figure = "server-peak"   // the most that the server's cgroup held
	sharedMemory figure = "shared-memory" // resident at the end
	sharedShare  figure = "shared-share"  // the part of the measured bytes that took shared memory
)

type figures map[figure]float64

func (f figure) unit() bench.Unit {
	switch f {
	case rate:
		return bench.PerSecond
	case bandwidth:
		return bench.BytesPerSecond
	case clientCores:
		return bench.Cores
	case serverPeak, sharedMemory:
		return bench.Footprint
	}
	return bench.Nanoseconds
}

func rateFigures(perSecond float64, size int) figures {
	return figures{rate: perSecond, meanTime: 1e9 / perSecond, bandwidth: perSecond * float64(size)}
}

// targets gives the least speed-up over each baseline that is aimed for.
type targets map[contender]float64

// A limit is a target for our own figure, where a ratio would not do.
type limit struct {
	Most     float64 `json:"most"`
	AboveTCP bool    `json:"above_tcp,omitempty"` // Most is added to TCP's figure
}

// A line is one line of a table.
type line struct {
	title   string
	figure  figure
	targets targets
	limit   *limit
}

// A row is one workload under one condition.
type row struct {
	name       string
	table      string
	workload   workload
	condition  condition
	contenders []contender
	lines      []line

	stretch   int // multiplies the time of a measurement, for figures that settle slowly
	maxRounds int // for a row that takes long; zero for no bound

	// mayUseTCP lets bytes stay on the anchor, as that is a fair way to be no
	// worse than TCP. Their share is reported. In other rows it is a failure.
	mayUseTCP bool
}

var (
	pair    = []contender{shm, tcp}
	sockets = []contender{shm, tcp, unixSock}
	servers = []contender{shm, tcp, unixSock, none}
)

func simple(name, title string, w workload, who []contender, f figure, t targets) row {
	return row{name: name, workload: w, contenders: who, lines: []line{{title: title, figure: f, targets: t}}}
}

func load(kind workloadKind, conns, size int) workload {
	return workload{Kind: kind, Conns: conns, Size: size}
}

func allRows() []row {
	table := func(name string, mayUseTCP bool, rows []row) []row {
		for i := range rows {
			rows[i].table, rows[i].mayUseTCP = name, mayUseTCP
		}
		return rows
	}
	return slices.Concat(
		table("speed", false, speedRows()),
		table("dials", true, dialRows()),
		table("ordinary", true, ordinaryRows()),
		table("scarce", true, scarceRows()),
		table("neighbors", false, besideRows()))
}

func speedRows() []row {
	withLimits := []contender{shm, tcp, unixSock, ucx, hardware}
	return []row{
		simple("pingpong-1", "64 B ping-pong", load(pingPong, 1, 64), withLimits, meanTime, targets{tcp: 30, ucx: 1}),
		simple("pingpong-64", "64 B ping-pong, 64 connections", load(pingPong, 64, 64), servers, rate, targets{tcp: 15}),
		simple("pingpong-1000", "64 B ping-pong, 1,000 connections", load(pingPong, 1000, 64), sockets, rate, targets{tcp: 8}),
		simple("writes-64b", "64 B writes, one way", load(stream, 1, 64), []contender{shm, tcp, unixSock, ucx}, rate, targets{tcp: 50, ucx: 1}),
		simple("writes-64k", "64 KiB writes, one way", load(stream, 1, 64<<10), withLimits, bandwidth, targets{tcp: 5, ucx: 1, hardware: 0.9}),
		simple("http-1", "net/http, 1 connection", load(httpGet, 1, 64), servers, rate, targets{tcp: 2.5}),
		simple("http-64", "net/http, 64 connections", load(httpGet, 64, 64), servers, rate, targets{tcp: 1.7}),
		simple("grpc-1", "gRPC unary, 1 caller", load(grpcCall, 1, 64), servers, rate, targets{tcp: 1.8}),
		simple("grpc-64", "gRPC unary, 64 callers", load(grpcCall, 64, 64), servers, rate, targets{tcp: 1.15}),
	}
}

func dialRows() []row {
	nearTCP := targets{tcp: 1 / 1.15}
	visits := func(e ends) workload { return workload{Kind: churn, Conns: 1, Size: 64, Ends: e} }
	return []row{
		simple("dial", "dial, round trip, close: both ours", visits(bothOurs), pair, meanTime, nearTCP),
		simple("dial-first", "dial, round trip, close: in a new process", load(firstDial, 1, 64), pair, medianTime, nearTCP),
		simple("dial-to-plain", "dial, round trip, close: to a plain server", visits(plainServer), pair, meanTime, nearTCP),
		simple("dial-from-plain", "dial, round trip, close: from a plain client", visits(plainClient), pair, meanTime, nearTCP),
		simple("dial-direct", `dial, round trip, close: on "shm"`, visits(direct), sockets, meanTime, targets{tcp: 5}),
		simple("dial-busy", "Dial, while 16 server goroutines compute",
			workload{Kind: dialOnly, Interval: time.Millisecond, Computing: 16}, pair, medianTime, nearTCP),
	}
}

func ordinaryRows() []row {
	even := targets{tcp: 1}
	requests := func(perSecond int) workload {
		return workload{Kind: random, Conns: 16, Size: 64, Interval: time.Second / time.Duration(perSecond)}
	}
	rows := []row{
		simple("commit-64b", "group commit, 64 B writes", load(groupCommit, 1, 64), pair, rate, even),
		simple("commit-64k", "group commit, 64 KiB writes", load(groupCommit, 1, 64<<10), pair, bandwidth, even),
		{
			name: "blocked-writer", workload: load(slowReader, 1, 32<<10), contenders: pair,
			lines: []line{{title: "writer behind a slow reader: share of a core", figure: clientCores, limit: &limit{0.05, true}}},
		},
		{
			name: "paced", workload: workload{Kind: paced, Conns: 1, Size: 64, Interval: time.Millisecond}, contenders: pair, stretch: 2,
			lines: []line{
				{title: "1 message/ms: median round trip", figure: medianTime, targets: even},
				{title: "1 message/ms: p99 round trip", figure: p99Time},
				{title: "1 message/ms: CPU for each", figure: cpuTime, targets: even},
			},
		},
	}
	for _, thousands := range []int{5, 20, 50} {
		title := fmt.Sprintf("%d,000/s at random: ", thousands)
		rows = append(rows, row{
			name: fmt.Sprintf("random-%dk", thousands), workload: requests(1000 * thousands), contenders: pair, stretch: 2,
			lines: []line{
				{title: title + "median round trip", figure: medianTime, targets: even},
				{title: title + "CPU for each", figure: cpuTime, targets: even},
			},
		})
	}
	computing := requests(2000)
	computing.Computing = 2
	return append(rows,
		row{
			name: "random-computing", workload: computing, contenders: pair, stretch: 4,
			lines: []line{{title: "2,000/s beside 2 computing goroutines: p99", figure: p99Time, targets: even}},
		},
		row{
			name: "processes", workload: load(processes, 2000, 64), contenders: pair, stretch: 7, maxRounds: 2,
			lines: []line{{title: "2,000 busy client processes, from their start", figure: rate, targets: even}},
		},
		row{
			name: "stalled-uploads", workload: load(stalled, 70, 8<<20), condition: smallServer, contenders: pair, stretch: 7, maxRounds: 2,
			lines: []line{{title: "70 stalled uploads: peak of a 200 MiB server", figure: serverPeak, limit: &limit{Most: memoryLimit}}},
		},
		row{
			name: "stalled-then-idle", workload: load(stallToIdle, 1000, 512<<10), contenders: []contender{shm}, stretch: 17, maxRounds: 1,
			lines: []line{{title: "1,000 stalled, read out, then idle: rings kept", figure: sharedMemory, limit: &limit{Most: 8 << 20}}},
		})
}

func scarceRows() []row {
	even := targets{tcp: 1}
	rows := []row{simple("onecore", "ping-pong, both on one core", load(pingPong, 1, 64), pair, meanTime, targets{tcp: 3})}
	rows[0].condition = oneCore
	for _, c := range []struct {
		name, title string
		condition   condition
		stretch     int
	}{
		{"procs1", "GOMAXPROCS=1", oneProc, 1},
		{"quota", "quota of half a core", quota, 2},
		{"crowded", "all cores taken", crowded, 2},
	} {
		for _, r := range []row{
			simple("pingpong-1", "ping-pong", load(pingPong, 1, 64), pair, meanTime, even),
			simple("pingpong-64", "ping-pong, 64 conns", load(pingPong, 64, 64), pair, rate, even),
			simple("writes-64k", "64 KiB writes", load(stream, 1, 64<<10), pair, bandwidth, even),
			simple("http-1", "net/http", load(httpGet, 1, 64), pair, rate, even),
		} {
			r.name = c.name + "-" + r.name
			r.lines[0].title = c.title + ": " + r.lines[0].title
			r.condition, r.stretch = c.condition, c.stretch
			rows = append(rows, r)
		}
	}
	return rows
}

func besideRows() []row {
	neighbours := func(name, title string, c condition) row {
		return row{
			name: name, workload: load(beside, 1, 64), condition: c, contenders: pair, stretch: 2,
			lines: []line{
				{title: title + ": timer lateness, median", figure: timerMedian},
				{title: title + ": timer lateness, p99", figure: timerP99},
				{title: title + ": TCP round trip, median", figure: medianTime},
				{title: title + ": TCP round trip, p99", figure: p99Time},
			},
		}
	}
	return []row{
		neighbours("beside", "beside ping-pong", unhindered),
		neighbours("beside-procs1", "beside, GOMAXPROCS=1", oneProc),
	}
}
