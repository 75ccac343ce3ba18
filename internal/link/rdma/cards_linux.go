package rdma

import (
	"math/bits"
	"os"
	"sync"

	"github.com/sdpnet/sdpnet/internal/link/rdmacm"
	"github.com/sdpnet/sdpnet/internal/verbs"
	"github.com/sdpnet/sdpnet/physreg"
)

// calls are those in which cards differ from what they announce. Tests replace them,
// to give a Soft-RoCE device a card's habit.
var calls = struct {
	createQP     func(*rdmacm.Endpoint, verbs.QPConfig) (verbs.QPInfo, error)
	createLoneQP func(verbs.PD, verbs.CQ, int) (verbs.QPInfo, error)
	post         func(verbs.QP, []verbs.RecvWR, []verbs.SendWR) error
	resizeCQ     func(verbs.CQ, int) error
	newWindow    func(*physreg.Domain) (*physreg.Window, error)
}{(*rdmacm.Endpoint).CreateQP, verbs.PD.CreateLoneQP, verbs.QP.Post, verbs.CQ.Resize, (*physreg.Domain).NewWindow}

const vendorMellanox = 0x02c9

// resizesSafely reports whether a completion queue keeps its ring if resizing it
// fails. The providers of bnxt_re and Soft-RoCE unmap it first.
func resizesSafely(attr *verbs.DeviceAttr) bool { return attr.Vendor == vendorMellanox }

// trial is what a device turned out to have of the features that it announces.
type trial struct {
	once                    sync.Once
	windows, sendInvalidate bool
}

// tried returns the outcome of the workspace's trial, which it makes the first time.
func (w *workspace) tried() *trial {
	t := &w.trial
	t.once.Do(func() {
		window, err := calls.newWindow(w.domain)
		if t.windows = err == nil; t.windows {
			t.sendInvalidate = w.dev.Attr.SendInvalidate && w.takesSendInvalidate()
			window.Free()
		}
	})
	return t
}

// takesSendInvalidate posts one to a queue pair that has failed, and so sends nothing.
func (w *workspace) takesSendInvalidate() bool {
	return w.tryLoneQP(0, func(made verbs.QPInfo) bool {
		return made.QP.Fail() == nil && calls.post(made.QP, nil, []verbs.SendWR{{Op: verbs.OpSendInvalidate}}) == nil
	})
}

// grantsAnyInline reports whether the device grants more inline data than any can send.
// MANA does, since it ignores that limit and the flag alike.
func (w *workspace) grantsAnyInline() bool {
	const absurd = 1 << 20
	return w.tryLoneQP(absurd, func(made verbs.QPInfo) bool { return made.Inline >= absurd })
}

// tryLoneQP returns what f says of a new queue pair, or false if there can be none.
func (w *workspace) tryLoneQP(inline int, f func(verbs.QPInfo) bool) bool {
	cq, err := w.dev.Context.CreateCQ(2, 0, 0)
	if err != nil {
		return false
	}
	defer func() { _ = cq.Destroy() }()
	made, err := calls.createLoneQP(w.domain.PD(), cq, inline)
	if err != nil {
		return false
	}
	defer func() { _ = made.QP.Destroy() }()
	return f(made)
}

// No query says how much memory a card pins for a queue. These are mlx5's sizes.
const (
	completionBytes = 64
	receiveBytes    = 16
	sendHeaderBytes = 64
)

// queueMemory is a queue's share of verbs.QueueBytes.
type queueMemory int64

// set counts size bytes, in whole pages, in place of what was counted before. A
// software device pins none.
func (m *queueMemory) set(attr *verbs.DeviceAttr, size int) {
	if page := os.Getpagesize(); !attr.Software {
		now := queueMemory((size + page - 1) / page * page)
		verbs.QueueBytes.Add(int64(now - *m))
		*m = now
	}
}

func queuePairBytes(inline int) int {
	return sendDepth<<bits.Len(uint(sendHeaderBytes+inline-1)) + recvRing*receiveBytes
}
