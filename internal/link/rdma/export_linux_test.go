package rdma

import (
	"fmt"
	"slices"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/link/rdmacm"
	"github.com/sdpnet/sdpnet/internal/verbs"
	"github.com/sdpnet/sdpnet/physreg"
)

const (
	RecvDepth = recvDepth
	SRQStart  = srqStart
	Mellanox  = vendorMellanox
	CQStart   = cqStart
)

func replace[T any](t *testing.T, p *T, v T) {
	old := *p
	*p = v
	t.Cleanup(func() { *p = old })
}

// Leftovers names what the package holds besides listeners and sentinels.
func Leftovers() error {
	if n := len(workspaces()); n > 0 {
		return fmt.Errorf("%d workspaces", n)
	}
	return rdmacm.Leftover()
}

// These three need a package that has no leftovers, at both ends of the test.

// Pretend changes what the open devices are thought to be.
func Pretend(t *testing.T, change func(*verbs.DeviceAttr)) {
	require.NotEmpty(t, rdmacm.OpenDevices())
	for _, d := range rdmacm.OpenDevices() {
		attr := d.Attr
		change(&attr)
		replace(t, &d.Attr, attr)
	}
}

// RefuseResize makes the resizing of completion queues fail, and counts the tries.
func RefuseResize(t *testing.T, tries *atomic.Int32) {
	replace(t, &calls.resizeCQ, func(verbs.CQ, int) error {
		tries.Add(1)
		return syscall.ENOMEM
	})
}

// GrantInline makes the device grant at most n bytes whatever is asked, as Omni-Path
// and hns do, and refuse a longer inline send.
func GrantInline(t *testing.T, n int) {
	replace(t, &calls.createQP, func(e *rdmacm.Endpoint, c verbs.QPConfig) (verbs.QPInfo, error) {
		c.Inline = min(c.Inline, n)
		info, err := e.CreateQP(c)
		info.Inline = c.Inline
		return info, err
	})
	refuseSends(t, func(wr verbs.SendWR) bool { return wr.Flags&verbs.Inline != 0 && int(wr.Len) > n })
}

// IgnoreInline makes the device grant any inline size and ignore the flag, as MANA does.
func IgnoreInline(t *testing.T) {
	replace(t, &calls.createLoneQP, func(pd verbs.PD, cq verbs.CQ, inline int) (verbs.QPInfo, error) {
		info, err := pd.CreateLoneQP(cq, 0)
		info.Inline = inline
		return info, err
	})
	replace(t, &calls.post, func(qp verbs.QP, recvs []verbs.RecvWR, sends []verbs.SendWR) error {
		for i := range sends {
			sends[i].Flags &^= verbs.Inline
		}
		return qp.Post(recvs, sends)
	})
}

// RefuseSendInvalidate is the habit of bnxt_re's provider before rdma-core 47.
func RefuseSendInvalidate(t *testing.T) {
	refuseSends(t, func(wr verbs.SendWR) bool { return wr.Op == verbs.OpSendInvalidate })
}

func refuseSends(t *testing.T, bad func(verbs.SendWR) bool) {
	replace(t, &calls.post, func(qp verbs.QP, recvs []verbs.RecvWR, sends []verbs.SendWR) error {
		if slices.ContainsFunc(sends, bad) {
			return syscall.EINVAL
		}
		return qp.Post(recvs, sends)
	})
}

// RefuseWindows makes the device announce windows that it cannot make, as bnxt_re does.
func RefuseWindows(t *testing.T) {
	replace(t, &calls.newWindow, func(*physreg.Domain) (*physreg.Window, error) { return nil, syscall.EOPNOTSUPP })
}

// AwaitDisconnectsForEver turns a needless wait for a peer into a leak.
func AwaitDisconnectsForEver(t *testing.T) { replace(t, &disconnectWait, time.Hour) }

// QueueSizes lists the completion queues.
func QueueSizes() (sizes []int) {
	cqs, _ := workspaces()[0].queues()
	for _, q := range cqs {
		q.mu.Lock()
		sizes = append(sizes, q.size)
		q.mu.Unlock()
	}
	return sizes
}

// QueueMembers counts the links of each completion queue.
func QueueMembers() (counts []int) {
	cqs, _ := workspaces()[0].queues()
	for _, q := range cqs {
		counts = append(counts, len(q.members()))
	}
	return counts
}

// SharedBuffers counts the shared receive queue's buffers, and those on loan.
func SharedBuffers() (total, lent int) {
	_, s := workspaces()[0].queues()
	if s == nil {
		return 0, 0
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.buffers), s.lent
}

// Inline is the limit that the device has accepted.
func (l *Link) Inline() int { return l.tx.inline }

// Inject acts as if the device had reported an event for l or a queue of its.
func (l *Link) Inject(kind verbs.AsyncType) {
	event := verbs.AsyncEvent{Type: kind, Object: uintptr(l.qp), QPNum: l.qpNum}
	if kind == verbs.SRQError {
		event = verbs.AsyncEvent{Type: kind, Object: uintptr(l.rx.srq.handle)}
	}
	l.work.handle(event)
}

// Choke shrinks l's completion queue, and keeps it from being polled during f.
// The function that f gets reports whether the queue has been found broken.
func (l *Link) Choke(t *testing.T, f func(broken func() bool)) {
	l.cq.drain()
	l.cq.mu.Lock()
	defer l.cq.mu.Unlock()
	require.NoError(t, l.cq.handle.Resize(1))
	f(l.cq.broken.Load)
}

// AcceptAndFail ends the link before this process can fetch the reply to it.
func (l *Link) AcceptAndFail() (err error) {
	rdmacm.HoldEvents(func() {
		err = l.Accept(nil)
		l.fail(errOverrun)
		l.end()
	})
	return err
}

// EndpointOf returns a link's.
func EndpointOf(l *Link) *rdmacm.Endpoint { return l.ep }
