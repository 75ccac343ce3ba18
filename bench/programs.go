package main

import (
	"fmt"
	"net"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/sdpnet/sdpnet/bench/job"
)

func programRows() (rows []row) {
	for _, p := range []struct {
		name, title string
		kind        job.Kind
		servers     func(c cell, dir string) []process
	}{
		{"Etcd/put", "etcd put", job.EtcdPut, etcd},
		{"Etcd/get", "etcd get", job.EtcdGet, etcd},
		{"Etcd/watch", "etcd put, watched on all members", job.EtcdReplicate, etcd},
		{"NATS", "NATS request", job.NATS, nats},
		{"Redis", "go-redis GETSET", job.Redis, redis},
		{"Caddy", "Caddy before a Go server", job.HTTP, caddy},
	} {
		for _, callers := range []int{1, 32} {
			rows = append(rows, row{
				name: fmt.Sprintf("%s/callers=%d", p.name, callers), title: fmt.Sprintf("%s, %d at a time", p.title, callers),
				job: load(p.kind, callers, 64), program: p.servers, stretch: 3,
				lines: []line{tcp(0), figure("CPU for each", "cpu-ns/op", 0)},
			})
		}
	}
	return rows
}

// etcd is three members, which serve clients on the cell's first addresses.
func etcd(c cell, dir string) (members []process) {
	var cluster []string
	for i := range 3 {
		cluster = append(cluster, fmt.Sprintf("member%d=http://%s", i, c.address(3+i)))
	}
	for i := range 3 {
		name, clients, peers := fmt.Sprint("member", i), "http://"+c.address(i), "http://"+c.address(3+i)
		members = append(members, c.program("etcd", c.address(i),
			"--name", name, "--data-dir", filepath.Join(dir, name), "--log-level", "error",
			"--listen-client-urls", clients, "--advertise-client-urls", clients,
			"--listen-peer-urls", peers, "--initial-advertise-peer-urls", peers, "--initial-cluster", strings.Join(cluster, ","),
			"--heartbeat-interval", strconv.Itoa(100**slow), "--election-timeout", strconv.Itoa(1000**slow)))
	}
	return members
}

func nats(c cell, _ string) []process {
	host, port, _ := net.SplitHostPort(c.address(0))
	return []process{c.program("nats", c.address(0), "--addr", host, "--port", port)}
}

func redis(c cell, _ string) []process {
	return []process{c.program("redis", c.address(0), c.address(0))}
}

func caddy(c cell, _ string) []process {
	backend := c.worker(job.Server)
	backend.job.Addrs = []string{c.address(1)}
	return []process{backend, c.program("caddy", c.address(0), "reverse-proxy", "--from", "http://"+c.address(0), "--to", c.address(1))}
}
