//go:build !linux

package stream

import (
	"errors"
	"io"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet/sdp"
)

// Off Linux there is no Pairing, and so no Stream.

type socket struct {
	syscall.RawConn
	receiver *receiver
}

type receiver struct{}

func (socket) receive([]byte) (int, error) { return 0, errors.ErrUnsupported }
func (socket) send([]byte) (int, error)    { return 0, errors.ErrUnsupported }
func (socket) count() (int, error)         { return 0, errors.ErrUnsupported }
func (socket) peek([]byte) int             { return 0 }
func (socket) discard(int) int             { return 0 }
func (socket) waiting() int                { return 0 }
func (socket) unsent() int                 { return 0 }
func (socket) trouble() (bool, bool)       { return false, false }
func (socket) peerEnded() bool             { return false }
func (socket) endTaken() bool              { return false }
func (socket) countPeeks() bool            { return false }
func (socket) stopCountingPeeks() int      { return 0 }
func (socket) hasTaken(uint64) bool        { return false }
func (socket) pastUrgent(func())           {}
func (socket) readShut() bool              { return false }
func (socket) changesBytes() bool          { return false }
func (socket) widen()                      {}
func (socket) sendBuffer() int             { return 0 }
func (socket) canHold(int) bool            { return false }
func (socket) growSendBuffer(int)          {}
func (socket) withRoom(int, func())        {}
func (socket) ackAtOnce()                  {}
func (socket) shutRead()                   {}
func (socket) dissolve()                   {}

var errNoSubstitute = errors.ErrUnsupported

func offer([]byte, func(uintptr) bool) (outcome, error)      { return outcome{}, errNoSubstitute }
func offerLink(*sdp.Leg, func(uintptr) bool) (outcome, bool) { return outcome{}, false }
func offerLast(bool, func(uintptr) bool) (outcome, error)    { return outcome{}, errNoSubstitute }

type stranded struct{}

func (*Stream) tendStranded()     {}
func (*Stream) isHopeless() bool  { return false }
func (*Stream) mayBePolled() bool { return false }
func (*Stream) checkPolled()      {}
func (*Stream) checkPollers()     {}
func (*Stream) lookAtOnce()       {}
func (*Stream) checkCopied()      {}
func (*Stream) doubt(time.Time)   {}
func surveyIfQuick(time.Time)     {}

type watch struct{}

func (watch) start(socket, func()) error { return errors.ErrUnsupported }
func (watch) want(socket, bool, bool)    {}
func (watch) stop(socket)                {}

// FillFrom leaves all of r to the caller.
func FillFrom(Lender, io.Reader) (int64, bool, error) { return 0, false, nil }

// DrainTo leaves all of c to the caller.
func DrainTo(Lender, io.Writer, func(error) error) (int64, bool, error) { return 0, false, nil }
