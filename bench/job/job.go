// Package job is what the harness says to the processes that it measures. They
// get a [Job] as they start, and then exchange JSON values with it.
package job

import (
	"errors"
	"io"
	"log"
	"os"
	"runtime"
	"runtime/debug"
	"runtime/pprof"
	"time"

	"github.com/sdpnet/sdpnet/internal/bench"
)

// A Kind names a workload.
type Kind string

// The workloads of the worker, and then those of the real programs' client.
const (
	PingPong   Kind = "pingpong"    // round trips, flat out
	Paced      Kind = "paced"       // a round trip in each Interval
	Random     Kind = "random"      // the same, at random times
	Beside     Kind = "beside"      // a timer and a plain connection, beside PingPong
	Processes  Kind = "processes"   // PingPong, with a process for each connection
	Writes     Kind = "writes"      // one way, flat out
	Commit     Kind = "commit"      // Writes to a reader that works after each large Read
	SlowReader Kind = "slow-reader" // Writes to a reader that works for each byte
	Visits     Kind = "visits"      // a new connection for each Count round trips
	Deliveries Kind = "deliveries"  // a new connection for each Count writes
	HTTP       Kind = "http"
	GRPC       Kind = "grpc"

	EtcdPut       Kind = "etcd-put"
	EtcdGet       Kind = "etcd-get"
	EtcdReplicate Kind = "etcd-replicate"
	NATS          Kind = "nats"
	Redis         Kind = "redis"
)

// A Role is a process's part in a workload.
type Role int

// The roles.
const (
	Client Role = iota
	Server
	Child // a client's own process, which makes one connection
)

// A Job is what one process does.
type Job struct {
	Kind      Kind
	Conns     int // connections, or callers that share one
	Size      int // bytes in a message
	Count     int
	Interval  time.Duration // between the requests of all connections together
	Computing int           // goroutines in the server that only compute
	Weigh     bool          // the processes give back their garbage before each report, so that their memory can be measured
	Fresh     bool          // each connection is made by a new process

	Network  string
	ZeroCopy string // read or write forces that mode at every size
	Buffers  bool   // messages lie in the library's Buffers

	Role    Role
	Addrs   []string
	Time    time.Duration
	Profile string // the file for a CPU profile of the measured part, or empty
}

// Figures are values by their units, as in Go's benchmark format.
type Figures map[string]float64

// A Step is how far a client has come.
type Step int

// The steps. The harness answers each but the last with a bool.
const (
	Warming Step = iota // the answer says whether the warm-up may end
	Opened              // the measured part begins
	Closed              // it has ended
	Done
)

// A Report is a message to the harness.
type Report struct {
	Step    Step
	Allocs  uint64 // so far
	Ops     int64
	Figures Figures
}

// report is for Opened and Closed, between which it profiles.
func (j Job) report(step Step) Report {
	if step == Closed {
		pprof.StopCPUProfile()
	} else if j.Profile != "" {
		f, err := os.Create(j.Profile) // the process's exit closes it
		if err == nil {
			err = pprof.StartCPUProfile(f)
		}
		if err != nil {
			log.Fatal(err)
		}
	}
	if j.Weigh {
		debug.FreeOSMemory()
	}
	var memory runtime.MemStats
	runtime.ReadMemStats(&memory)
	return Report{Step: step, Allocs: memory.Mallocs}
}

// Answer is a server's part. It says that it is ready, and then reports at each
// step that the harness sends, until it is stopped.
func (j Job) Answer(harness *bench.Parent) error {
	for r := (Report{}); ; r = j.report(r.Step) {
		if err := harness.Send(r); err != nil {
			return err
		}
		if err := harness.Receive(&r.Step); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
	}
}

// Measure is a client's part. It gives run a window that keeps the harness
// informed, and reports the result with the figures that run has set.
func (j Job) Measure(harness *bench.Parent, run func(bench.Window, Figures) (bench.Result, error)) error {
	var failure error
	tell := func(r Report) (yes bool) {
		failure = errors.Join(failure, harness.Send(r), harness.Receive(&yes))
		return yes || failure != nil
	}
	got := Figures{}
	r, err := run(bench.Window{
		Length: j.Time,
		Ready:  func() bool { return tell(Report{Step: Warming}) },
		Opened: func() { tell(j.report(Opened)) },
		Closed: func() { tell(j.report(Closed)) },
	}, got)
	if err := errors.Join(err, failure); err != nil {
		return err
	}
	if got["ns/op"] == 0 {
		got["ns/op"] = 1e9 / r.PerSecond()
	}
	if r.Times != nil {
		got["p50-ns"], got["p99-ns"] = float64(r.Times.Quantile(0.5)), float64(r.Times.Quantile(0.99))
	}
	return harness.Send(Report{Step: Done, Ops: r.Ops, Figures: got})
}
