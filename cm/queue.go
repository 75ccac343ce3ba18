package cm

import (
	"errors"
	"net"
	"net/netip"
	"os"
	"sync"
	"syscall"
	"time"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/host"
)

// DefaultBacklog is the most direct connections that wait, unless the program says.
const DefaultBacklog = 4096

// Socket is the kernel's side of a listener.
type Socket interface {
	net.Listener
	syscall.Conn
	SetDeadline(t time.Time) error
}

// Item is a connection: Plain if that is set, and otherwise Direct.
type Item struct {
	Plain  net.Conn
	Direct Conn
}

// Queue is a listener's queue: the kernel's, merged with that of the direct connections,
// which the kernel knows nothing of. Its owner sets the exported fields, and then calls Start.
//
// Next takes a connection from the kernel itself, as package net does, so a process that
// does not call it gets none. A direct connection that arrives calls that off by the
// socket's deadline. Only while a direct handshake needs the socket does a goroutine of ours
// accept, and what else it finds then waits in the queue.
type Queue struct {
	Backlog int

	// DirectOnly resets the socket's connections instead of handing them out.
	DirectOnly bool

	// claim, if it is set, sees each of the socket's connections as soon as it
	// arrives, and reports whether it has taken it.
	claim func(net.Conn) bool

	socket Socket
	raw    syscall.RawConn

	mu      sync.Mutex
	changed sync.Cond
	closed  bool

	items    []Item // from head on
	head     int
	reserved int // places of direct connections, in the queue or on their way
	plain    int // plain connections in the queue

	callers     int  // in Next
	inKernel    int  // those of them, and acceptAhead, that are in the socket's Accept
	calledOff   bool // the socket's deadline is in the past
	kernelsTurn bool // a direct connection was handed out since the kernel was last asked
	ahead       sync.WaitGroup
	runsAhead   bool

	deadline time.Time
	expired  bool
	timer    *time.Timer

	shared     bool      // another process may have the socket
	lastCaller time.Time // when Next last returned, once shared
	accepted   bool      // Next has been called

	proofs  map[netip.AddrPort]*portProof
	visits  cache[netip.AddrPort, bool]
	visited bool // there has been one
}

// NewQueue returns a queue that owns socket once it has been started.
func NewQueue() *Queue {
	q := &Queue{Backlog: DefaultBacklog}
	q.changed.L = &q.mu
	return q
}

// Start makes the queue take connections from socket too.
func (q *Queue) Start(socket Socket) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.socket = socket
	q.raw, _ = socket.SyscallConn() // fails only for a nil listener
	q.runAheadIfNeeded()
}

// Len is the number of connections that wait here.
func (q *Queue) Len() int {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.len()
}

func (q *Queue) len() int { return len(q.items) - q.head }

func (q *Queue) push(item Item) {
	if q.head > len(q.items)/2 {
		n := copy(q.items, q.items[q.head:])
		clear(q.items[n:])
		q.items, q.head = q.items[:n], 0
	}
	q.items = append(q.items, item)
	q.changed.Broadcast()
	if q.callers > 0 && !q.DirectOnly {
		q.callOff()
	}
}

func (q *Queue) pop() Item {
	item := q.items[q.head]
	q.items[q.head] = Item{}
	q.head++
	if q.kernelsTurn = item.Plain == nil && !q.DirectOnly; item.Plain == nil {
		q.reserved--
	} else {
		q.plain--
		q.runAheadIfNeeded()
	}
	return item
}

// Next is Accept.
func (q *Queue) Next() (Item, error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.callers, q.accepted = q.callers+1, true
	defer func() {
		if q.callers--; q.shared {
			q.lastCaller = time.Now()
		}
	}()
	for {
		switch {
		case q.closed:
			return Item{}, net.ErrClosed
		case q.expired:
			return Item{}, os.ErrDeadlineExceeded
		case q.len() > 0 && !q.isKernelsTurn():
			return q.pop(), nil
		case q.DirectOnly || q.calledOff && q.inKernel > 0:
			q.changed.Wait()
		default:
			if c, err := q.fromKernel(); c != nil || err != nil && !q.closed {
				return Item{Plain: c}, err
			}
		}
	}
}

// isKernelsTurn keeps direct clients that never let us wait from starving the others.
func (q *Queue) isKernelsTurn() bool {
	turn := q.kernelsTurn && q.inKernel == 0 && host.Readable(q.raw)
	if q.kernelsTurn = false; turn {
		// Another process may take the connection first.
		time.AfterFunc(time.Millisecond, func() {
			q.mu.Lock()
			defer q.mu.Unlock()
			if q.len() > 0 {
				q.callOff()
			}
		})
	}
	return turn
}

// fromKernel drops the lock to accept. It returns neither a connection nor an error
// if it was called off, or if the connection was not for the program.
func (q *Queue) fromKernel() (net.Conn, error) {
	if q.calledOff {
		q.calledOff = false
		_ = q.socket.SetDeadline(time.Time{}) // fails only once closed
	}
	q.inKernel++
	q.mu.Unlock()
	c, err := q.socket.Accept()
	claimed := err == nil && q.claim != nil && q.claim(c)
	q.mu.Lock()
	if q.inKernel--; q.calledOff {
		q.changed.Broadcast()
	}
	if claimed || errors.Is(err, os.ErrDeadlineExceeded) || err == nil && q.intercept(c) {
		return nil, nil
	}
	return c, err
}

// callOff brings back those that are in the socket's Accept.
func (q *Queue) callOff() {
	if q.inKernel > 0 && !q.calledOff {
		q.calledOff = true
		_ = q.socket.SetDeadline(time.Unix(1, 0))
	}
}

// SetDeadline is *net.TCPListener's.
func (q *Queue) SetDeadline(t time.Time) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.closed {
		return q.socket.SetDeadline(t) // for its error
	}
	q.deadline = t
	q.applyDeadline()
	return nil
}

func (q *Queue) applyDeadline() {
	if q.timer != nil {
		q.timer.Stop()
	}
	left := time.Until(q.deadline)
	if q.expired = !q.deadline.IsZero() && left <= 0; q.expired {
		q.changed.Broadcast()
		q.callOff()
	} else if !q.deadline.IsZero() {
		q.timer = time.AfterFunc(left, func() {
			q.mu.Lock()
			defer q.mu.Unlock()
			q.applyDeadline()
		})
	}
}

// acceptingFor is how long a program counts as accepting after an Accept.
const acceptingFor = time.Second

// share says that another process may have the socket.
func (q *Queue) share() {
	q.mu.Lock()
	defer q.mu.Unlock()
	if !q.shared && q.accepted {
		q.lastCaller = time.Now()
	}
	q.shared = true
}

// Close closes the socket, and resets the connections that wait.
func (q *Queue) Close() error {
	q.mu.Lock()
	if q.closed {
		q.mu.Unlock()
		return net.ErrClosed
	}
	q.closed, q.deadline = true, time.Time{}
	q.applyDeadline()
	q.changed.Broadcast()
	items := q.items[q.head:]
	q.items, q.head = nil, 0
	q.mu.Unlock()

	err := q.socket.Close()
	q.ahead.Wait()
	var resets sync.WaitGroup
	for _, item := range items {
		switch {
		case item.Plain != nil:
			reset(item.Plain)
		case item.Direct.RDMA:
			resets.Go(item.Direct.Stream.Abort) // each may wait for its peer
		default:
			item.Direct.Stream.Abort()
		}
	}
	resets.Wait()
	return err
}

func reset(c net.Conn) {
	if tcp, ok := c.(*net.TCPConn); ok {
		_ = tcp.SetLinger(0)
	}
	c.Close()
}

// admit reserves a place for a direct connection, or returns the refusal for its dialer.
func (q *Queue) admit() error {
	q.mu.Lock()
	defer q.mu.Unlock()
	switch {
	case q.closed:
		return config.RefusedClosed
	case q.shared && !q.DirectOnly && q.callers == 0 && time.Since(q.lastCaller) > acceptingFor:
		return config.RefusedClosed // the kernel's queue leads to whoever does accept
	case q.reserved >= q.Backlog:
		return config.RefusedBacklog
	}
	q.reserved++
	return nil
}

// deliver fills a reserved place. It resets c if the listener has closed.
func (q *Queue) deliver(c Conn) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.closed {
		go c.Stream.Abort()
		return
	}
	q.push(Item{Direct: c})
}

// withdraw gives a reserved place back.
func (q *Queue) withdraw() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.reserved--
}
