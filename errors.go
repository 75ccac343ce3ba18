package sdpnet

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"os"
	"strings"
	"syscall"

	"github.com/sdpnet/sdpnet/internal/config"
)

// A PathError says why a transport was not used. [InfoOf] lists them for a
// connection, and errors.As finds one in the error of a Dial or Listen that
// could not fall back to TCP.
type PathError struct {
	Transport Transport
	Cause     string
	Remedy    string // what cures it, or after "check " where to look; may be empty
	Err       error  // the underlying error, if there is one
}

func (e *PathError) Error() string {
	return e.Transport.String() + ": " + (&config.Unavailable{Cause: e.Cause, Remedy: e.Remedy, Err: e.Err}).Error()
}

// Unwrap returns e.Err.
func (e *PathError) Unwrap() error { return e.Err }

// MarshalJSON encodes Err as its text.
func (e *PathError) MarshalJSON() ([]byte, error) {
	v := struct {
		Transport Transport `json:"transport"`
		Cause     string    `json:"cause"`
		Remedy    string    `json:"remedy,omitempty"`
		Err       string    `json:"error,omitempty"`
	}{Transport: e.Transport, Cause: e.Cause, Remedy: e.Remedy}
	if e.Err != nil {
		v.Err = e.Err.Error()
	}
	return json.Marshal(v)
}

var refusalRemedies = map[config.Refusal]string{
	config.RefusedVersion:   "upgrade sdpnet on the older end",
	config.RefusedBacklog:   "have the server accept faster, or raise ListenConfig.Backlog",
	config.RefusedMemory:    "check the server's ulimit -l, ulimit -n and memory limit",
	config.RefusedAddress:   "dial an address that the server listens on",
	config.RefusedLimit:     "close some connections",
	config.RefusedUnvisited: `dial "tcp", or set SDPNET_DIRECT_FROM_ANY_USER=1 in the server`,
}

func newPathError(t Transport, err error) *PathError {
	if u, ok := errors.AsType[*config.Unavailable](err); ok {
		return &PathError{Transport: t, Cause: u.Cause, Remedy: u.Remedy, Err: u.Err}
	}
	if r, ok := errors.AsType[config.Refusal](err); ok {
		return &PathError{Transport: t, Cause: "the handshake failed", Remedy: refusalRemedies[r], Err: err}
	}
	return &PathError{Transport: t, Cause: "the handshake failed", Err: err}
}

// pathErrors is the failure of every path that a call could take.
type pathErrors []*PathError

func (p pathErrors) Error() string {
	texts := make([]string, len(p))
	for i, e := range p {
		texts[i] = e.Error()
	}
	return strings.Join(texts, "; ")
}

func (p pathErrors) Unwrap() []error {
	errs := make([]error, len(p))
	for i, e := range p {
		errs[i] = e
	}
	return errs
}

// Timeout lets *net.OpError report one.
func (p pathErrors) Timeout() bool { return errors.Is(p, syscall.ETIMEDOUT) }

// listMisses returns the misses of the transports in among.
func listMisses(m *config.Misses, among config.TransportSet) pathErrors {
	var list pathErrors
	for _, t := range config.FastOrder {
		if m[t] != nil && among.Has(t) {
			list = append(list, newPathError(Transport(t), m[t]))
		}
	}
	return list
}

// syscallError wraps an errno as package net does, and leaves the rest alone.
func syscallError(call string, err error) error {
	if errno, ok := err.(syscall.Errno); ok { //nolint:errorlint // only a bare one
		return os.NewSyscallError(call, errno)
	}
	return err
}

// contextError is a context's error with the text that package net gives it.
type contextError struct{ err error }

func (e contextError) Error() string {
	if e.Timeout() {
		return "i/o timeout"
	}
	return "operation was canceled"
}

func (e contextError) Unwrap() error   { return e.err }
func (e contextError) Timeout() bool   { return errors.Is(e.err, context.DeadlineExceeded) }
func (e contextError) Temporary() bool { return e.Timeout() }

func isEOF(err error) bool { return err == io.EOF } //nolint:errorlint // only the bare one
