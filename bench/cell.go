package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"github.com/sdpnet/sdpnet/bench/job"
	"github.com/sdpnet/sdpnet/internal/bench"
)

// A cell is one row in one way.
type cell struct {
	row
	table *table
	way   way
	port  int // the first of its portsEach
}

const portsEach = 6

func (c cell) String() string { return c.name + "/way=" + c.way.name }

func (c cell) address(i int) string {
	if c.isUnix() && c.row.program != nil {
		return c.socketFile(i)
	} else if c.isUnix() {
		return fmt.Sprint("@sdpnet-bench-", c.port+i)
	}
	return net.JoinHostPort(*host, strconv.Itoa(c.port+i))
}

// length returns how long the measured part takes.
func (c cell) length() time.Duration { return cmp.Or(c.once, *span*time.Duration(max(c.stretch, 1))) }

// A process is a worker or the real programs' client, which have a job, or else a
// real server, which is ready once it listens on address.
type process struct {
	build, program string
	job            *job.Job
	address        string
	args           []string
}

func (c cell) program(name, address string, args ...string) process {
	return process{build: c.way.build, program: name, address: address, args: args}
}

func (c cell) worker(role job.Role) process {
	j := c.job
	j.Role, j.Time, j.Addrs = role, c.length(), []string{c.address(0), c.address(1), c.address(2)}
	j.Network, j.ZeroCopy, j.Buffers = cmp.Or(c.way.network, "tcp"), c.way.zeroCopy, c.way.buffers
	if *profiles != "" {
		end := map[job.Role]string{job.Client: "client", job.Server: "server"}[role]
		j.Profile = filepath.Join(*profiles, strings.NewReplacer("/", "-", "=", "-").Replace(c.String())+"-"+end+".prof")
	}
	p := process{build: c.way.build, program: "worker", job: &j}
	if role == job.Server && c.condition == plainServer || role == job.Client && c.condition == plainClient {
		p.build = plain.build
	}
	return p
}

// servers lists the cell's servers, which may keep files in dir.
func (c cell) servers(dir string) []process {
	if c.row.program != nil {
		return c.row.program(c, dir)
	}
	return []process{c.worker(job.Server)}
}

func (c cell) client() process {
	p := c.worker(job.Client)
	if c.row.program != nil && c.job.Kind != job.HTTP {
		p.program = "client"
	}
	return p
}

// measure makes one measurement, in new processes.
func (c cell) measure() (ops int64, got job.Figures, err error) {
	if c.way.measure != nil {
		ns, err := c.way.measure(c)
		return 1, job.Figures{"ns/op": ns}, err
	}
	ctx, cancel := context.WithTimeoutCause(context.Background(), c.length()+time.Duration(*slow)*time.Minute, errors.New("it took too long"))
	defer cancel()
	s, err := newStage(ctx, c)
	defer func() { err = errors.Join(err, context.Cause(ctx), s.close()) }()
	if err == nil && !*remote {
		err = s.startServers()
	}
	if err != nil {
		return 0, nil, err
	}
	if c.tool != nil {
		return c.tool(s)
	}
	client, err := s.start(c.client())
	if err != nil {
		return 0, nil, err
	}

	m := meter{stage: s, client: client}
	defer m.close()
	for {
		var r job.Report
		if err := client.Receive(&r); err != nil {
			return 0, nil, err
		}
		answer := true
		switch r.Step {
		case job.Warming:
			answer, err = m.warm()
		case job.Opened:
			err = m.begin(r)
		case job.Closed:
			err = m.end(r)
		case job.Done:
			got, err := m.figures(r.Ops)
			maps.Copy(got, r.Figures)
			return r.Ops, got, err
		}
		if err := errors.Join(err, client.Send(answer)); err != nil {
			return 0, nil, err
		}
	}
}

// serve runs the servers of all cells for another host, until its input ends.
func serve(cells []cell) (err error) {
	for _, c := range cells {
		s, stageErr := newStage(context.Background(), c)
		defer func() { err = errors.Join(err, s.close()) }()
		if stageErr != nil {
			return stageErr
		}
		if err := s.startServers(); err != nil {
			return fmt.Errorf("%v: %w", c, err)
		}
	}
	fmt.Println("serving")
	_, _ = os.Stdin.Read(make([]byte, 1))
	return nil
}

// A stage is the processes of one measurement.
type stage struct {
	ctx     context.Context
	cell    cell
	dir     string // in memory, so that no disk sets the pace
	cgroup  string
	workers []*bench.Peer // the servers that have a job
	peers   []*bench.Peer // all that are measured
	hogs    []*bench.Peer
}

// newStage returns a stage that must be closed, also with an error.
func newStage(ctx context.Context, c cell) (s *stage, err error) {
	s = &stage{ctx: ctx, cell: c}
	if s.dir, err = os.MkdirTemp("/dev/shm", "sdpnet-bench"); err != nil {
		return s, err
	}
	return s, s.impose()
}

func (s *stage) start(p process) (*bench.Peer, error) {
	cmd, err := bench.Command(p.job)
	if err != nil {
		return nil, err
	}
	cmd.Args = append(s.launcher(), append([]string{pathOf(p.build, p.program)}, p.args...)...)
	if p.build == installed {
		cmd.Args = p.args
	}
	cmd.Path = cmd.Args[0]
	cmd.Env = append(append(cmd.Env, s.cell.way.env...), "XDG_DATA_HOME="+s.dir, "XDG_CONFIG_HOME="+s.dir)
	if overRDMA() {
		cmd.Env = append(cmd.Env, "SDPNET_TRANSPORTS=rdma,tcp")
	}
	if s.cell.job.Kind == job.Beside {
		cmd.Env = append(cmd.Env, fmt.Sprint("SDPNET_PORTS=", s.cell.port))
	}
	peer, err := bench.Start(s.ctx, cmd)
	if err == nil {
		s.peers = append(s.peers, peer)
	}
	return peer, err
}

func (s *stage) startServers() error {
	servers := s.cell.servers(s.dir)
	for _, p := range servers {
		if _, err := s.start(p); err != nil {
			return err
		}
	}
	for i, p := range servers {
		if p.job != nil {
			s.workers = append(s.workers, s.peers[i])
			if err := s.peers[i].Receive(new(job.Report)); err != nil {
				return err
			}
		} else if err := awaitListener(p.address); err != nil {
			return s.peers[i].Explain(err)
		}
	}
	return nil
}

func awaitListener(address string) error {
	for giveUp := time.Now().Add(time.Duration(*slow) * 30 * time.Second); ; time.Sleep(20 * time.Millisecond) {
		c, err := net.Dial(networkOf(address), address)
		if err == nil {
			return c.Close()
		}
		if time.Now().After(giveUp) {
			return err
		}
	}
}

func (s *stage) close() error {
	for _, p := range append(s.peers, s.hogs...) {
		p.Kill()
	}
	var err error
	if s.cgroup != "" {
		err = os.Remove(s.cgroup)
	}
	return errors.Join(err, os.RemoveAll(s.dir))
}
