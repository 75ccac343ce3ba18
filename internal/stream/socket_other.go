//go:build !linux

package stream

import (
	"errors"
	"io"
	"syscall"
)

// Off Linux there is no Way, and so no Stream.

func receiveNow(syscall.RawConn, []byte) (int, error) { return 0, errors.ErrUnsupported }
func sendNow(syscall.RawConn, []byte) (int, error)    { return 0, errors.ErrUnsupported }
func waiting(syscall.RawConn) int                     { return 0 }
func unsent(syscall.RawConn) int                      { return 0 }
func hasError(syscall.RawConn) bool                   { return false }
func discardInput(syscall.RawConn)                    {}
func dissolve(syscall.RawConn)                        {}

func offer([]byte, error, func(uintptr) bool) (outcome, error) {
	return outcome{}, errors.ErrUnsupported
}

type watch struct{}

func (watch) start(syscall.RawConn, func()) error { return errors.ErrUnsupported }
func (watch) includeInput(syscall.RawConn)        {}
func (watch) stop(syscall.RawConn)                {}

// FillFrom leaves all of r to the caller.
func FillFrom(Lender, io.Reader) (int64, bool, error) { return 0, false, nil }

// DrainTo leaves all of c to the caller.
func DrainTo(Lender, io.Writer, func(error) error) (int64, bool, error) { return 0, false, nil }
