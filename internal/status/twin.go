package status

import (
	"encoding/json"
	"net"
	"sync/atomic"
)

// A program that imports the library and is built by sdpgo has two copies of this
// package: its own, and the one in package net. The second runs the server for both,
// and each adds the other's answers to its own.

// A twin is the other copy, perhaps of another version. The copies share no named
// type, so this one has no name of its own, and may not change.
type twin = interface {
	// Answer takes a request and returns a Process, both in JSON.
	Answer(request []byte) []byte

	// AddListed counts things for which the server must run.
	AddListed(n int)
}

// hookedDialer is a net.Dialer in a program that sdpgo has built.
type hookedDialer interface{ SdpgoJoin(guest any) (host any) }

var (
	// hostCopy is set in the program's copy, and guestCopy in package net's.
	hostCopy  twin
	guestCopy atomic.Pointer[twin]
)

func init() {
	if hooks, ok := any(new(net.Dialer)).(hookedDialer); ok {
		hostCopy, _ = hooks.SdpgoJoin(thisCopy{}).(twin)
	}
}

// Join is called in package net's copy. It takes the program's, and returns this one.
func Join(guest any) (host any) {
	if t, ok := guest.(twin); ok && guestCopy.CompareAndSwap(nil, &t) {
		return thisCopy{}
	}
	return nil
}

type thisCopy struct{}

func (thisCopy) Answer(text []byte) []byte {
	var r request
	_ = json.Unmarshal(text, &r) // a field that another version has changed stays zero
	text, _ = json.Marshal(ownAnswer(r))
	return text
}

func (thisCopy) AddListed(n int) {
	registry.mu.Lock()
	defer registry.mu.Unlock()
	registry.listed.Add(int64(n))
	settle()
}

// startServing returns the function that ends it.
func startServing() (stop func()) {
	if hostCopy == nil {
		return startServer()
	}
	hostCopy.AddListed(1)
	return func() { hostCopy.AddListed(-1) }
}

// answer speaks for the whole process.
func answer(r request) Process {
	p, other := ownAnswer(r), hostCopy
	if guest := guestCopy.Load(); guest != nil {
		other = *guest
	}
	if other == nil {
		return p
	}
	var more Process
	text, _ := json.Marshal(r)                    // it holds only numbers and text
	_ = json.Unmarshal(other.Answer(text), &more) // as in Answer
	p.Listeners = append(p.Listeners, more.Listeners...)
	p.Conns = append(p.Conns, more.Conns...)
	p.setStats(p.Stats.plus(more.Stats))
	if p.Outcome != nil && more.Outcome != nil {
		p.Outcome.Streams += more.Outcome.Streams
		p.Outcome.Direct += more.Outcome.Direct
	}
	return p
}
