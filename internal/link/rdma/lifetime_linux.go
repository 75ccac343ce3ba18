package rdma

import (
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/sdpnet/sdpnet/internal/link/rdmacm"
)

// workspaceLinger is how long a workspace outlives its last link. It has
// goroutines, which must not be there when a test looks for leaks.
const workspaceLinger = 100 * time.Millisecond

// home is what the links of one workspace have in common.
type home struct {
	dev   *rdmacm.Device
	scope rdmacm.Scope
}

var openWorkspaces struct {
	sync.Mutex
	of map[home]*workspace
}

func workspaces() []*workspace {
	openWorkspaces.Lock()
	defer openWorkspaces.Unlock()
	return slices.Collect(maps.Values(openWorkspaces.of))
}

// enterWorkspace returns h's workspace, which stays until the matching leave.
func enterWorkspace(h home) (*workspace, error) {
	openWorkspaces.Lock()
	defer openWorkspaces.Unlock()
	w := openWorkspaces.of[h]
	if w == nil {
		var err error
		if w, err = newWorkspace(h); err != nil {
			return nil, err
		}
		if openWorkspaces.of == nil {
			openWorkspaces.of = map[home]*workspace{}
		}
		openWorkspaces.of[h] = w
		h.dev.Retain()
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
	if w.dev.Removed() || w.scope != 0 { // a bubble's clock would wait for the goroutines
		go w.closeIfIdle()
	} else if w.idle == nil {
		w.idle = time.AfterFunc(workspaceLinger, w.closeIfIdle)
	} else {
		w.idle.Reset(workspaceLinger)
	}
}

func (w *workspace) closeIfIdle() {
	openWorkspaces.Lock()
	defer openWorkspaces.Unlock()
	if w.users == 0 && openWorkspaces.of[w.home] == w {
		delete(openWorkspaces.of, w.home)
		w.close()
		w.dev.Release()
	}
}
