package bench

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"sync"
)

// jobVar holds a peer's job as JSON.
const jobVar = "SDPNET_BENCH_JOB"

// Command returns a command that runs this program again with args, so that
// its call of [RunIfPeer] does job.
func Command(job any, args ...string) (*exec.Cmd, error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	encoded, err := json.Marshal(job)
	if err != nil {
		return nil, err
	}
	cmd := exec.Command(self, args...)
	cmd.Env = append(os.Environ(), jobVar+"="+string(encoded))
	return cmd, nil
}

// RunIfPeer does the job of a process that [Command] made, and exits. In any
// other process it returns at once.
func RunIfPeer[Job any](do func(Job, *Parent) error) {
	encoded, ok := os.LookupEnv(jobVar)
	if !ok {
		return
	}
	var job Job
	err := json.Unmarshal([]byte(encoded), &job)
	if err == nil {
		err = do(job, &Parent{json.NewDecoder(os.Stdin)})
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	os.Exit(0)
}

// Parent is the process that started this one.
type Parent struct{ input *json.Decoder }

// Send gives the parent a value for [Peer.Receive].
func (*Parent) Send(v any) error { return json.NewEncoder(os.Stdout).Encode(v) }

// Receive waits for a value from [Peer.Send]. It returns io.EOF once the parent
// has called [Peer.Stop] or has died.
func (p *Parent) Receive(v any) error { return p.input.Decode(v) }

// SendAndWait sends v, and returns when the parent stops this process.
func (p *Parent) SendAndWait(v any) error {
	if err := p.Send(v); err != nil {
		return err
	}
	return unlessEOF(p.Receive(new(any)))
}

// A Peer is a process that this one started. It is killed when its context
// ends and, on Linux, when this process does.
type Peer struct {
	cmd    *exec.Cmd
	input  io.WriteCloser
	output *json.Decoder
	stderr bytes.Buffer // may be read once wait has returned
	wait   func() error
}

// StartJob starts a copy of this program that does job.
func StartJob(ctx context.Context, job any, args ...string) (*Peer, error) {
	cmd, err := Command(job, args...)
	if err != nil {
		return nil, err
	}
	return Start(ctx, cmd)
}

// Start starts cmd. Unless cmd has a Stderr, what it writes there is kept for
// [Peer.Explain].
func Start(ctx context.Context, cmd *exec.Cmd) (*Peer, error) {
	p := &Peer{cmd: cmd}
	cmd.SysProcAttr = peerAttr()
	if cmd.Stderr == nil {
		cmd.Stderr = &p.stderr
	}
	in, err := cmd.StdinPipe()
	if err != nil {
		return nil, err
	}
	if cmd.Stdout == nil {
		out, err := cmd.StdoutPipe()
		if err != nil {
			return nil, err
		}
		p.output = json.NewDecoder(out)
	}
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	release := context.AfterFunc(ctx, func() { _ = cmd.Process.Kill() })
	p.input = in
	p.wait = sync.OnceValue(func() error {
		defer release()
		return cmd.Wait()
	})
	return p, nil
}

// PID returns the peer's process ID.
func (p *Peer) PID() int { return p.cmd.Process.Pid }

// Send gives the peer a value for [Parent.Receive].
func (p *Peer) Send(v any) error {
	if err := json.NewEncoder(p.input).Encode(v); err != nil {
		return p.Explain(err)
	}
	return nil
}

// Receive waits for a value from [Parent.Send]. The peer's command must not have
// had a Stdout of its own.
func (p *Peer) Receive(v any) error {
	if err := p.output.Decode(v); err != nil {
		return p.Explain(fmt.Errorf("the other process gave no reply: %w", err))
	}
	return nil
}

// Stop ends the peer's input, and waits for it to exit.
func (p *Peer) Stop() error {
	p.input.Close()
	if err := p.wait(); err != nil {
		return p.Explain(err)
	}
	return nil
}

// Kill ends the peer at once, if it is still running.
func (p *Peer) Kill() {
	_ = p.cmd.Process.Kill() // it may have ended already
	_ = p.wait()
}

// Explain kills the peer. It returns the peer's own complaint if it made one,
// and otherwise err.
func (p *Peer) Explain(err error) error {
	p.Kill()
	if said := strings.TrimSpace(p.stderr.String()); said != "" {
		return errors.New(said)
	}
	return err
}
