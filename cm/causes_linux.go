package cm

import (
	"errors"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/host"
	"github.com/sdpnet/sdpnet/internal/status"
)

// causes is what a pairing tells of a stream that is on TCP. It is under pairing.mu.
type causes struct {
	why    error
	untold error // becomes why if the connection goes on

	// check, unless it is nil, returns why there can never be a link. It costs more than a
	// short connection should pay, so it is called only if someone asks.
	check func() error

	counted bool // in status.StayedOnTCP, or as having moved
	logged  bool
}

// The causes for which a stream can end on TCP with nothing having failed.
const (
	causeShort      = "the connection ended before a link would have paid"
	causeUnfinished = "the connection ended while its link was being made"
)

// Why implements stream.Pairing.
func (p *pairing) Why() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if check := p.check; check != nil && (p.phase == idle || p.phase == searching) {
		p.check = nil
		if err := check(); err != nil {
			p.enter(stopped)
			p.failed(err)
		}
	}
	return p.why
}

// failed records why an attempt has, unless that is only because the connection is ending.
func (p *pairing) failed(err error) {
	at, closed := host.TCPOffsets(p.socket, p.dialed)
	_, obstacle := errors.AsType[*config.Unavailable](err)
	if closed != nil || at.PeerEnded && (at.Ended || !obstacle) {
		p.count(causeUnfinished)
	} else {
		p.stayed(err)
	}
}

// noGreeting stops a pairing whose greeting will never go. why may be nil.
func (p *pairing) noGreeting(why error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	wanted := p.phase != stopped
	p.enter(stopped)
	switch {
	case why == nil, !wanted:
	case p.dialed && errors.Is(why, errEndedUngreeted):
		p.untold = why // the server may just have closed
	default:
		p.stayed(why)
	}
}

func (p *pairing) stayed(why error) {
	if _, ok := errors.AsType[*config.Unavailable](why); !ok {
		why = &config.Unavailable{Cause: "no link could be made", Err: why}
	}
	p.why = why
	p.count(why.Error())
	if log := p.cfg.Log; log != config.Silent && !p.logged {
		p.logged = true
		go log.Debug("sdpnet: staying on TCP", "local", p.conn.LocalAddr(), "remote", p.conn.RemoteAddr(), "cause", why.Error())
	}
}

func (p *pairing) countEnd() {
	if p.attempt != nil {
		p.count(causeUnfinished)
	}
	p.count(causeShort)
}

// count counts a stream that has never moved, once.
func (p *pairing) count(cause string) {
	if !p.counted {
		p.counted = true
		status.StayedOnTCP.Add(status.Cause{cause})
	}
}
