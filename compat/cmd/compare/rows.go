//go:build linux

package main

import "github.com/sdpnet/sdpnet/internal/bench"

// A contender is one way to carry a workload.
type contender string

const (
	shm      contender = "shm"  // this library, with default settings
	tcp      contender = "tcp"  // package net over loopback
	unixSock contender = "unix" // package net over a Unix socket
	ucx      contender = "ucx"  // ucx_perftest
	hardware contender = "hw"   // bare shared memory, with no protocol
)

// contenders is all of them, in the order of the table's columns.
var contenders = []contender{shm, tcp, unixSock, ucx, hardware}

type workloadKind string

const (
	pingPong workloadKind = "pingpong"
	stream   workloadKind = "stream"
	httpGet  workloadKind = "http"
	grpcCall workloadKind = "grpc"
	churn    workloadKind = "dial"
	paced    workloadKind = "paced"
	beside   workloadKind = "beside"
)

type workload struct {
	Kind  workloadKind
	Conns int // connections, or callers on gRPC's one connection
	Size  int // bytes in a message
}

// A condition is what the two processes have to put up with.
type condition int

const (
	unhindered condition = iota
	oneCore              // both are bound to the same core
	oneProc              // GOMAXPROCS=1 in both
	quota                // both share a cgroup with half a core
	crowded              // twice as many busy processes as cores run beside them
)

// A figure is one of the values that a client reports.
type figure string

const (
	rate        figure = "rate"      // operations a second
	meanTime    figure = "mean"      // the inverse of rate
	bandwidth   figure = "bandwidth" // rate times size
	medianTime  figure = "median"
	p99Time     figure = "p99"
	cpuTime     figure = "cpu" // of both processes, for each message
	timerMedian figure = "timer-median"
	timerP99    figure = "timer-p99"
)

type figures map[figure]float64

func (f figure) unit() bench.Unit {
	switch f {
	case rate:
		return bench.PerSecond
	case bandwidth:
		return bench.BytesPerSecond
	}
	return bench.Nanoseconds
}

func rateFigures(perSecond float64, size int) figures {
	return figures{rate: perSecond, meanTime: 1e9 / perSecond, bandwidth: perSecond * float64(size)}
}

// targets gives the least speed-up over each baseline that is aimed for.
type targets map[contender]float64

// A line is one line of the table.
type line struct {
	title   string
	figure  figure
	targets targets
}

// A row is one workload under one condition.
type row struct {
	name       string
	workload   workload
	condition  condition
	contenders []contender
	long       bool // takes twice the time, as its figures settle slowly
	lines      []line
}

func allRows() []row {
	var (
		pair    = []contender{shm, tcp}
		sockets = []contender{shm, tcp, unixSock}
	)
	simple := func(name, title string, w workload, who []contender, f figure, t targets) row {
		return row{name: name, workload: w, contenders: who, lines: []line{{title, f, t}}}
	}
	rows := []row{
		simple("pingpong-1", "64 B ping-pong", workload{pingPong, 1, 64}, contenders, meanTime, targets{tcp: 30, ucx: 1}),
		simple("pingpong-64", "64 B ping-pong, 64 connections", workload{pingPong, 64, 64}, sockets, rate, targets{tcp: 15}),
		simple("pingpong-1000", "64 B ping-pong, 1,000 connections", workload{pingPong, 1000, 64}, sockets, rate, targets{tcp: 6}),
		simple("writes-64b", "64 B writes, one way", workload{stream, 1, 64}, []contender{shm, tcp, unixSock, ucx}, rate, targets{tcp: 50, ucx: 1}),
		simple("writes-64k", "64 KiB writes, one way", workload{stream, 1, 64 << 10}, contenders, bandwidth, targets{tcp: 5, ucx: 1}),
		simple("http-1", "net/http, 1 connection", workload{httpGet, 1, 64}, sockets, rate, targets{tcp: 2.5}),
		simple("http-64", "net/http, 64 connections", workload{httpGet, 64, 64}, sockets, rate, targets{tcp: 1.7}),
		simple("grpc-1", "gRPC unary, 1 caller", workload{grpcCall, 1, 64}, sockets, rate, targets{tcp: 1.5}),
		simple("grpc-64", "gRPC unary, 64 callers", workload{grpcCall, 64, 64}, sockets, rate, targets{tcp: 1}),
		simple("dial", "dial, one round trip, close", workload{churn, 1, 64}, sockets, meanTime, targets{tcp: 10}),
		{
			name: "onecore", workload: workload{pingPong, 1, 64}, condition: oneCore, contenders: sockets,
			lines: []line{{"ping-pong, both on one core", meanTime, targets{tcp: 3}}},
		},
		{
			name: "paced", workload: workload{paced, 1, 64}, contenders: sockets, long: true,
			lines: []line{
				{"1 message/ms: median round trip", medianTime, targets{tcp: 1}},
				{"1 message/ms: p99 round trip", p99Time, nil},
				{"1 message/ms: CPU for each", cpuTime, targets{tcp: 1 / 1.5}},
			},
		},
	}

	for _, c := range []struct {
		name, title string
		condition   condition
	}{
		{"procs1", "GOMAXPROCS=1", oneProc},
		{"quota", "quota of half a core", quota},
		{"crowded", "all cores taken", crowded},
	} {
		for _, r := range []row{
			simple("pingpong-1", "ping-pong", workload{pingPong, 1, 64}, pair, meanTime, targets{tcp: 1}),
			simple("pingpong-64", "ping-pong, 64 conns", workload{pingPong, 64, 64}, pair, rate, targets{tcp: 1}),
			simple("writes-64k", "64 KiB writes", workload{stream, 1, 64 << 10}, pair, bandwidth, targets{tcp: 1}),
			simple("http-1", "net/http", workload{httpGet, 1, 64}, pair, rate, targets{tcp: 1}),
		} {
			r.name = c.name + "-" + r.name
			r.lines[0].title = c.title + ": " + r.lines[0].title
			r.condition, r.long = c.condition, c.condition != oneProc
			rows = append(rows, r)
		}
	}

	neighbours := func(name, title string, c condition) row {
		return row{
			name: name, workload: workload{beside, 1, 64}, condition: c, contenders: pair, long: true,
			lines: []line{
				{title + ": timer lateness, median", timerMedian, nil},
				{title + ": timer lateness, p99", timerP99, nil},
				{title + ": TCP round trip, median", medianTime, nil},
				{title + ": TCP round trip, p99", p99Time, nil},
			},
		}
	}
	return append(rows,
		neighbours("beside", "beside ping-pong", unhindered),
		neighbours("beside-procs1", "beside, GOMAXPROCS=1", oneProc))
}
