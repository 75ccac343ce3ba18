//go:build linux

package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os/exec"
	"strings"
	"sync"
	"syscall"
)

// A process is a running child. It is killed when its context ends, and when
// this program does.
type process struct {
	cmd    *exec.Cmd
	input  io.Closer
	output *json.Decoder
	stderr bytes.Buffer // readable once wait has returned
	wait   func() error
}

// childAttr also keeps the terminal's interrupt from a child, which would
// otherwise look like a failed measurement.
func childAttr() *syscall.SysProcAttr {
	return &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL, Setpgid: true}
}

func start(ctx context.Context, cmd *exec.Cmd) (*process, error) {
	p := &process{cmd: cmd}
	cmd.SysProcAttr, cmd.Stderr = childAttr(), &p.stderr
	in, err := cmd.StdinPipe()
	if err != nil {
		return nil, err
	}
	out, err := cmd.StdoutPipe()
	if err != nil {
		return nil, err
	}
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	release := context.AfterFunc(ctx, func() { _ = cmd.Process.Kill() })
	p.input, p.output = in, json.NewDecoder(out)
	p.wait = sync.OnceValue(func() error {
		defer release()
		return cmd.Wait()
	})
	return p, nil
}

// receive reads the child's one reply.
func (p *process) receive(reply any) error {
	if err := p.output.Decode(reply); err != nil {
		return p.explain(fmt.Errorf("a child gave no reply: %w", err))
	}
	return nil
}

// stop asks the child to end, and waits for it.
func (p *process) stop() error {
	p.input.Close()
	if err := p.wait(); err != nil {
		return p.explain(err)
	}
	return nil
}

func (p *process) kill() {
	_ = p.cmd.Process.Kill() // it may have ended already
	_ = p.wait()
}

// explain ends the child, and returns its own complaint if it made one.
func (p *process) explain(err error) error {
	p.kill()
	if said := strings.TrimSpace(p.stderr.String()); said != "" {
		return errors.New(said)
	}
	return err
}
