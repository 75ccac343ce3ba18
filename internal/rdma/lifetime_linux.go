package rdma

import (
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/sdpnet/sdpnet/internal/rdmacm"
)

// workspaceLinger is how long a workspace outlives its last link.
const workspaceLinger = time.Second

var openWorkspaces struct {
	sync.Mutex
	of map[*rdmacm.Device]*workspace
}

func workspaces() []*workspace {
	openWorkspaces.Lock()
	defer openWorkspaces.Unlock()
	return slices.Collect(maps.Values(openWorkspaces.of))
}

// enterWorkspace returns d's workspace, which stays until the matching leave.
func enterWorkspace(d *rdmacm.Device) (*workspace, error) {
	openWorkspaces.Lock()
	defer openWorkspaces.Unlock()
	w := openWorkspaces.of[d]
	if w == nil {
		var err error
		if w, err = newWorkspace(d); err != nil {
			return nil, err
		}
		if openWorkspaces.of == nil {
			openWorkspaces.of = map[*rdmacm.Device]*workspace{}
		}
		openWorkspaces.of[d] = w
		d.Retain()
		d.OnRemoval(func() {
			w.evictAll(rdmacm.ErrRemoved)
			w.closeIfIdle()
		})
	}
	w.users++
	return w, nil
}

func (w *workspace) leave() {
	openWorkspaces.Lock()
	defer openWorkspaces.Unlock()
	if w.users--; w.users > 0 {
		return
	}
	delay := workspaceLinger
	if w.dev.Removed() {
		delay = 0
	}
	if w.idle == nil {
		w.idle = time.AfterFunc(delay, w.closeIfIdle)
	} else {
		w.idle.Reset(delay)
	}
}

func (w *workspace) closeIfIdle() {
	openWorkspaces.Lock()
	defer openWorkspaces.Unlock()
	if w.users == 0 && openWorkspaces.of[w.dev] == w {
		delete(openWorkspaces.of, w.dev)
		w.dev.OnRemoval(nil)
		w.close()
		w.dev.Release()
	}
}
