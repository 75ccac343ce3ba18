//go:build linux

package main

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"log"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/compat/programs/internal/work"
)

// A build is the command that made a set of binaries.
type build string

const (
	plain  build = "go"
	hooked build = "sdpgo"
)

// patience bounds the wait for another process, which may be emulated.
const patience = 3 * time.Minute

// A site is the processes of one build of a program that run on this machine.
type site struct {
	build     build
	dir       string // in memory, so that no disk sets the pace
	processes []process
	reserved  []net.Listener

	// The client's input and output, if it runs here.
	orders  io.Writer
	results *json.Decoder
}

type process struct {
	name string
	*exec.Cmd
}

// lastPort counts alike in both guests.
var lastPort = 20000

// address returns a new address for a server on that guest.
func (s *site) address(of int) string {
	if *guest != 0 {
		lastPort++
		return fmt.Sprintf("192.0.2.%d:%d", of, lastPort)
	}
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	s.reserved = append(s.reserved, l)
	return l.Addr().String()
}

// with starts a build of p, calls use, and ends the processes. On failure it
// prints what they said.
func with(p program, b build, use func(*site) error) error {
	dir, err := os.MkdirTemp("/dev/shm", "programs")
	if err != nil {
		return err
	}
	s := &site{build: b, dir: dir}
	if err = s.start(p); err == nil {
		err = use(s)
	}
	for _, p := range s.processes {
		_ = p.Process.Kill() // it may have ended already
		_ = p.Wait()
		if said, _ := os.ReadFile(filepath.Join(dir, p.name+".log")); err != nil {
			log.Printf("== the last words of %s:\n%s", p.name, said[max(len(said)-3000, 0):])
		}
	}
	return cmp.Or(err, os.RemoveAll(dir))
}

func (s *site) start(p program) error {
	commands := p.commands(s)
	for _, l := range s.reserved {
		l.Close()
	}
	for _, c := range commands {
		if *guest != 0 && *guest != c.guest {
			continue
		}
		output, err := os.Create(filepath.Join(s.dir, c.name+".log"))
		if err != nil {
			return err
		}
		defer output.Close()
		cmd := exec.Command(filepath.Join(*bin, string(s.build), c.args[0]), c.args[1:]...)
		cmd.Stderr, cmd.SysProcAttr = output, &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
		if c.address == "" {
			if err := s.attachClient(cmd, commands[:len(commands)-1]); err != nil {
				return err
			}
		}
		if err := cmd.Start(); err != nil {
			return err
		}
		s.processes = append(s.processes, process{c.name, cmd})
	}
	return nil
}

// attachClient waits for the servers, and prepares to talk with the client.
func (s *site) attachClient(client *exec.Cmd, servers []command) error {
	for _, server := range servers {
		if err := await(func() error {
			c, err := net.Dial("tcp", server.address)
			if err == nil {
				c.Close()
			}
			return err
		}); err != nil {
			return err
		}
	}
	results, err := client.StdoutPipe()
	if err != nil {
		return err
	}
	s.results = json.NewDecoder(results)
	s.orders, err = client.StdinPipe()
	return err
}

func await(try func() error) error {
	for giveUp := time.Now().Add(patience); ; time.Sleep(100 * time.Millisecond) {
		if err := try(); err == nil || time.Now().After(giveUp) {
			return err
		}
	}
}

func (s *site) do(order work.Order) (result work.Result, err error) {
	if err = json.NewEncoder(s.orders).Encode(order); err == nil {
		err = s.results.Decode(&result)
	}
	if err != nil {
		return result, fmt.Errorf("the client failed: %w", err)
	}
	return result, nil
}

// cpuTime returns what all the processes have used so far.
func (s *site) cpuTime() (total time.Duration, err error) {
	for _, p := range s.processes {
		var t unix.Timespec
		clock := int32(^p.Process.Pid<<3 | 2) // as from clock_getcpuclockid
		if err := unix.ClockGettime(clock, &t); err != nil {
			return 0, os.NewSyscallError("clock_gettime", err)
		}
		total += time.Duration(t.Nano())
	}
	return total, nil
}
