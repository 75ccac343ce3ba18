package shm

import (
	"errors"
	"fmt"
	"testing"

	"github.com/sdpnet/sdpnet/internal/link"
	"github.com/sdpnet/sdpnet/internal/test/testenv"
)

// notified is a handler that says when it is.
type notified chan struct{}

func (n notified) Notify() {
	select {
	case n <- struct{}{}:
	default:
	}
}

func TestRelayReachesLinksThatNeverPassItOn(t *testing.T) {
	r := newRig(t, 0)
	var (
		links    []*Link
		handlers []notified
	)
	for i := range 6 {
		c, s := r.connect(t)
		defer c.link.Close(link.Graceful)
		links, handlers = append(links, s.link), append(handlers, make(notified, 1))
		s.link.Start(handlers[i])
		if i%3 != 0 {
			s.link.Arm(link.Message)
		}
	}
	links[0].slot.block.lane.wakeLate(links)
	for i, h := range handlers {
		testenv.Eventually(t, func() error {
			if len(h) == 0 {
				return fmt.Errorf("link %d has not been notified", i)
			}
			return nil
		})
		links[i].Close(link.Graceful)
	}

	r.listener.Retire()
	testenv.Eventually(t, func() error {
		if !r.listener.isFreed() {
			return errors.New("the relay still holds the trunk")
		}
		return nil
	})
}
