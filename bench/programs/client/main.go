// Client drives etcd, NATS or a Redis server with their own client libraries, and
// checks every answer. Like them, it knows nothing of sdpnet. The harness starts it.
package main

import (
	"bytes"
	"context"
	"fmt"
	"log"

	"github.com/sdpnet/sdpnet/bench/job"
	"github.com/sdpnet/sdpnet/internal/bench"
)

// An operation prepares one caller, and returns the step that it repeats. The
// step sends value, which changes each time, and checks what comes back.
type operation func(ctx context.Context, caller int, value []byte) (step func() error, err error)

func main() {
	bench.RunIfPeer(run)
	log.Fatal("scripts/bench starts this program")
}

func connect(j job.Job) (operation, error) {
	switch j.Kind {
	case job.NATS:
		return natsClient(j.Addrs[0])
	case job.Redis:
		return redisClient(j.Addrs[0], j.Conns), nil
	}
	c, err := etcdClient(j.Addrs)
	return map[job.Kind]operation{job.EtcdPut: c.put, job.EtcdGet: c.get, job.EtcdReplicate: c.replicate}[j.Kind], err
}

func run(j job.Job, harness *bench.Parent) error {
	prepare, err := connect(j)
	if err != nil {
		return err
	}
	ctx, ops := context.Background(), make([]bench.Op, j.Conns)
	for caller := range ops {
		value, n := bench.Message(j.Size), caller
		step, err := prepare(ctx, caller, value)
		if err != nil {
			return err
		}
		ops[caller] = func() error {
			n++
			value[n%len(value)]++
			return step()
		}
		if err := ops[caller](); err != nil { // a cluster may have yet to elect its leader
			return err
		}
	}
	return j.Measure(harness, func(w bench.Window, _ job.Figures) (bench.Result, error) {
		if j.Interval > 0 {
			return w.Latency(ctx, bench.Every(j.Interval), ops...)
		}
		return w.Rate(ctx, ops...)
	})
}

func expect(got, want []byte) error {
	if !bytes.Equal(got, want) {
		return fmt.Errorf("the answer of %d bytes is not the value of %d bytes that was sent", len(got), len(want))
	}
	return nil
}
