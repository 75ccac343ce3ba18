package host

import (
	"errors"
	"io"
	"sync"

	"golang.org/x/sys/unix"
)

// A descriptor that a stranger has sent can block whoever lets go of it last, for as
// long as the stranger likes: a TCP socket can linger, and a file can be FUSE's.
// Closing a Unix socket lets go of those that lie unread in it. So such closes run on
// a fixed few threads, and no caller waits for them.
const (
	maxClosers = 4

	// maxUnclosed is how many closes may wait before we take no new Unix sockets.
	maxUnclosed = 16
)

// ErrClosesStuck says that the fast path is given up until some of those closes return.
var ErrClosesStuck = errors.New("another process has sent descriptors whose close blocks")

var closes struct {
	sync.Mutex
	waiting []io.Closer
	closers int
}

// ClosesStuck reports whether so many closes wait that no new Unix socket may be opened
// to a stranger. That bounds the descriptors that wait.
func ClosesStuck() bool {
	closes.Lock()
	defer closes.Unlock()
	return len(closes.waiting) >= maxUnclosed
}

// Discard closes a descriptor that a stranger has sent, in the background.
func Discard(fd int) { closeLater(descriptor(fd)) }

func closeLater(c io.Closer) {
	closes.Lock()
	defer closes.Unlock()
	closes.waiting = append(closes.waiting, c)
	if closes.closers < maxClosers {
		closes.closers++
		go runCloses()
	}
}

func runCloses() {
	closes.Lock()
	defer closes.Unlock()
	for len(closes.waiting) > 0 {
		c := closes.waiting[0]
		closes.waiting = closes.waiting[1:]
		closes.Unlock()
		_ = c.Close()
		closes.Lock()
	}
	closes.waiting = nil
	closes.closers--
}

// droppers bounds the threads that are in dropUnseen.
var droppers = make(chan struct{}, maxClosers)

// dropUnseen reads p, which comes with a descriptor that we have no room for.
func dropUnseen(socket int, p []byte) error {
	select {
	case droppers <- struct{}{}:
		defer func() { <-droppers }()
		_, _, err := unix.Recvfrom(socket, p, unix.MSG_DONTWAIT)
		return err
	default:
		return ErrClosesStuck
	}
}
