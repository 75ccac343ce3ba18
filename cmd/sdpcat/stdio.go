package main

import (
	"errors"
	"io"
	"os"
	"sync"
)

const relayBuffer = 256 << 10

// A localError is a failure of standard input or output, which no later
// connection would get past.
type localError struct{ error }

func isLocal(err error) bool { return errors.As(err, new(localError)) }

// An input reads a file on a goroutine of its own, because such a read cannot
// be interrupted when a connection ends.
type input struct {
	terminal bool
	start    func()
	chunks   chan []byte // each is valid until the next is taken; closed at the end
	err      error       // set before chunks is closed; nil at a clean end
}

func newInput(f *os.File) *input {
	in := &input{terminal: isTerminal(f), chunks: make(chan []byte)}
	in.start = sync.OnceFunc(func() { go in.read(f) })
	return in
}

func (in *input) read(f *os.File) {
	defer close(in.chunks)
	buf, lent := make([]byte, relayBuffer), make([]byte, relayBuffer)
	for {
		if in.terminal {
			awaitForeground(f)
		}
		n, err := f.Read(buf)
		if n > 0 {
			in.chunks <- buf[:n]
			buf, lent = lent, buf
		}
		if err != nil {
			if !errors.Is(err, io.EOF) {
				in.err = localError{err}
			}
			return
		}
	}
}

// An output is where received bytes go.
type output struct {
	*os.File
	terminal bool
	storage  bool // it is a file or a disk, which can fill
	duplex   bool // it is a socket that is the input too, as under inetd
}

func newOutput(f, input *os.File) output {
	out := output{File: f, terminal: isTerminal(f)}
	info, err := f.Stat()
	if err != nil {
		return out
	}
	null, _ := os.Stat(os.DevNull)
	out.storage = info.Mode().IsRegular() || info.Mode()&os.ModeDevice != 0 && !out.terminal && !os.SameFile(info, null)
	in, _ := input.Stat()
	out.duplex = info.Mode()&os.ModeSocket != 0 && os.SameFile(info, in)
	return out
}

// end passes the peer's half-close on to whoever reads the output.
func (out output) end() error {
	if out.duplex {
		shutdownWrite(out.File) // closing does not, while the input holds it open
	}
	return out.Close()
}
