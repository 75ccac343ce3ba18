//go:build linux

package main

import (
	"fmt"
	"net"
	"path/filepath"
	"strings"

	"github.com/sdpnet/sdpnet/compat/programs/internal/work"
)

// A program is some servers and their client.
type program struct {
	name string

	// commands lists the servers, and then the client.
	commands func(s *site) []command

	check work.Order
	rows  []work.Order
}

// A command is one process of a program.
type command struct {
	name    string
	guest   int      // where it runs if there are two
	args    []string // beginning with the name of a binary
	address string   // where it serves the client
}

var programs = []program{
	{
		name: "etcd", commands: etcdCommands,
		check: work.Order{Operation: "replicate", Callers: 4, Size: 4096, Count: 100},
		rows:  append(fewAndMany("put"), fewAndMany("get")...),
	},
	{
		name: "nats",
		commands: func(s *site) []command {
			address := s.address(1)
			host, port, _ := net.SplitHostPort(address)
			return []command{
				{"nats-server", 1, []string{"nats-server", "--addr", host, "--port", port}, address},
				{"nats.go", 2, []string{"client", "nats", address}, ""},
			}
		},
		check: work.Order{Operation: "request", Callers: 4, Size: 4096, Count: 500},
		rows:  fewAndMany("request"),
	},
	{
		name: "redis",
		commands: func(s *site) []command {
			address := s.address(1)
			return []command{
				{"redcon", 1, []string{"redis", address}, address},
				{"go-redis", 2, []string{"client", "redis", address}, ""},
			}
		},
		check: work.Order{Operation: "getset", Callers: 4, Size: 4096, Count: 500},
		rows:  fewAndMany("getset"),
	},
	{
		// Its baseline is not TCP, but the imported library.
		name: "pingpong",
		commands: func(s *site) []command {
			address, with := s.address(1), map[build]string{plain: "sdpnet", hooked: "net"}[s.build]
			return []command{
				{"server", 1, []string{"pingpong", "server", with, address}, address},
				{"client", 2, []string{"pingpong", "client", with, address}, ""},
			}
		},
		check: work.Order{Operation: "echo", Callers: 1, Size: 4096, Count: 2000},
		rows:  []work.Order{{Operation: "echo", Callers: 1, Size: 64}},
	},
}

func fewAndMany(operation string) []work.Order {
	return []work.Order{{Operation: operation, Callers: 1, Size: 64}, {Operation: operation, Callers: 32, Size: 64}}
}

func etcdCommands(s *site) []command {
	var members []command
	var cluster, addresses []string
	for i, guest := range []int{1, 1, 2} {
		name, address, peer := fmt.Sprint("member", i+1), s.address(guest), "http://"+s.address(guest)
		cluster, addresses = append(cluster, name+"="+peer), append(addresses, address)
		members = append(members, command{name, guest, []string{
			"server", "--name", name, "--data-dir", filepath.Join(s.dir, name), "--log-level", "warn",
			"--listen-client-urls", "http://" + address, "--advertise-client-urls", "http://" + address,
			"--listen-peer-urls", peer, "--initial-advertise-peer-urls", peer,
			"--heartbeat-interval", "500", "--election-timeout", "5000", // a slow machine must not start an election
		}, address})
	}
	for i := range members {
		members[i].args = append(members[i].args, "--initial-cluster", strings.Join(cluster, ","))
	}
	return append(members, command{"client", 2, append([]string{"client", "etcd"}, addresses...), ""})
}
