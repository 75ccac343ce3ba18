package physreg

import (
	"os"

	"github.com/sdpnet/sdpnet/internal/verbs"
)

// Window is a type 2 memory window. It opens a [Region], which has no remote
// access of its own, to the peer of the one queue pair on which it is bound.
// Binding and invalidating are work requests, and need no system call.
type Window struct {
	mw  verbs.MW
	key verbs.RKey
}

// NewWindow makes a window that is not bound.
func (d *Domain) NewWindow() (*Window, error) {
	mw, err := d.pd.AllocWindow()
	if err != nil {
		return nil, os.NewSyscallError("ibv_alloc_mw", err)
	}
	return &Window{mw: mw, key: mw.RKey}, nil
}

// Bind returns the request that opens exactly r's bytes, under a new key. r needs
// verbs.WindowBind, and the window must not be bound.
func (w *Window) Bind(r *Region, access verbs.Access) verbs.SendWR {
	w.key = w.key.Next()
	return verbs.SendWR{
		Op: verbs.OpBindWindow, MW: w.mw.Handle, MR: r.reg.mr.Handle, RKey: w.key, Access: access,
		Addr: verbs.Address(r.bytes), Len: uint32(len(r.bytes)),
	}
}

// Invalidate returns the request that revokes the last Bind's key.
func (w *Window) Invalidate() verbs.SendWR {
	return verbs.SendWR{Op: verbs.OpLocalInvalidate, RKey: w.key}
}

// Free destroys the window, and so revokes its key even on a queue pair that has failed.
func (w *Window) Free() {
	_ = w.mw.Dealloc() // fails only if the device has gone
}
