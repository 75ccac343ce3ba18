//go:build linux && cgo

package verbs

/*
#cgo LDFLAGS: -ldl
#include "shim.h"
*/
import "C"

import (
	"encoding/binary"
	"errors"
	"sync"
	"syscall"
	"unsafe"
)

// The data path hands these to C as they are.
var (
	_ [unsafe.Sizeof(SendWR{})]byte = [C.sizeof_struct_sdpnet_send]byte{}
	_ [unsafe.Sizeof(RecvWR{})]byte = [C.sizeof_struct_sdpnet_recv]byte{}
	_ [unsafe.Sizeof(WC{})]byte     = [C.sizeof_struct_abi_ibv_wc]byte{}
)

// Built says whether this build can have RDMA.
const Built = true

type handle = C.sdpnet_handle

func errno(code C.int) error {
	if code == 0 {
		return nil
	}
	return syscall.Errno(code)
}

var libraries struct {
	sync.Mutex
	loaded bool
}

// Load opens the libraries. It must succeed before any other call. A failure is not
// remembered, since it may be for want of a descriptor.
func Load() error {
	libraries.Lock()
	defer libraries.Unlock()
	if !libraries.loaded {
		if why := C.sdpnet_load(); why != nil {
			return errors.New(C.GoString(why))
		}
		libraries.loaded = true
	}
	return nil
}

// Devices lists the host's devices. It leaves none of them open.
func Devices() ([]Device, error) {
	var list handle
	var n C.int
	if err := errno(C.sdpnet_device_list(&list, &n)); err != nil {
		return nil, err
	}
	defer C.sdpnet_free_device_list(list)
	devices := make([]Device, n)
	for i := range n {
		var dev C.struct_abi_ibv_device
		C.sdpnet_listed_device(list, i, &dev)
		d := &devices[i]
		var ctx handle
		if d.Err = errno(C.sdpnet_open_device(list, i, &ctx)); d.Err == nil {
			d.Err = d.query(Context(ctx))
			C.sdpnet_close_device(ctx)
		}
		d.Name, d.Path = C.GoString(&dev.name[0]), C.GoString(&dev.ibdev_path[0])
	}
	return devices, nil
}

func (d *Device) query(c Context) (err error) {
	if d.DeviceAttr, err = c.Query(); err != nil {
		return err
	}
	d.PortAttrs = make([]PortAttr, d.Ports)
	for i := range d.PortAttrs {
		if d.PortAttrs[i], err = c.QueryPort(uint8(i + 1)); err != nil {
			return err
		}
	}
	return nil
}

// Query reads the device's identity and limits.
func (c Context) Query() (DeviceAttr, error) {
	var dev C.struct_abi_ibv_device
	var a C.struct_abi_ibv_device_attr
	var vectors C.int
	if err := errno(C.sdpnet_query_device(handle(c), &dev, &a, &vectors)); err != nil {
		return DeviceAttr{}, err
	}
	const windows = C.ABI_IBV_DEVICE_MEM_WINDOW_TYPE_2A | C.ABI_IBV_DEVICE_MEM_WINDOW_TYPE_2B
	return DeviceAttr{
		Name:           C.GoString(&dev.name[0]),
		Path:           C.GoString(&dev.ibdev_path[0]),
		Firmware:       C.GoString(&a.fw_ver[0]),
		GUID:           binary.BigEndian.Uint64(binary.NativeEndian.AppendUint64(nil, uint64(a.node_guid))),
		Vendor:         uint32(a.vendor_id),
		Software:       isSoftware(C.GoString(&dev.ibdev_path[0])),
		Vectors:        int(vectors),
		IWARP:          dev.transport_type == C.ABI_IBV_TRANSPORT_IWARP,
		Ports:          int(a.phys_port_cnt),
		MaxMRSize:      uint64(a.max_mr_size),
		MaxQP:          int(a.max_qp),
		MaxQPWR:        int(a.max_qp_wr),
		MaxCQE:         int(a.max_cqe),
		MaxMR:          int(a.max_mr),
		MaxMW:          int(a.max_mw),
		MaxSRQ:         int(a.max_srq),
		MaxSRQWR:       int(a.max_srq_wr),
		MaxReadsServed: int(a.max_qp_rd_atom),
		MaxReadsSent:   int(a.max_qp_init_rd_atom),
		Windows:        a.device_cap_flags&windows != 0 && a.max_mw > 0,
		SendInvalidate: a.device_cap_flags&C.ABI_IBV_DEVICE_MEM_MGT_EXTENSIONS != 0,
	}, nil
}

// QueryPort reads the state of a port. The first is 1.
func (c Context) QueryPort(port uint8) (PortAttr, error) {
	var a C.struct_abi_ibv_port_attr
	if err := errno(C.sdpnet_query_port(handle(c), C.uint8_t(port), &a)); err != nil {
		return PortAttr{}, err
	}
	return PortAttr{
		State:      PortState(a.state),
		MTU:        128 << (a.active_mtu & 7),
		MaxMessage: uint32(a.max_msg_sz),
		Ethernet:   a.link_layer == C.ABI_IBV_LINK_LAYER_ETHERNET,
	}, nil
}

// FDs returns the descriptors, still the library's, for commands and for
// asynchronous events.
func (c Context) FDs() (command, async int) {
	var cmd, events C.int
	C.sdpnet_context_fds(handle(c), &cmd, &events)
	return int(cmd), int(events)
}

// NextEvent fetches and acknowledges an asynchronous event. If the descriptor
// is non-blocking and there is none, the error is EAGAIN.
func (c Context) NextEvent() (AsyncEvent, error) {
	var e C.struct_sdpnet_async_event
	err := errno(C.sdpnet_async_event(handle(c), &e))
	return AsyncEvent{Type: AsyncType(e._type), Object: uintptr(e.object), QPNum: uint32(e.qp_num)}, err
}

// AllocPD makes a protection domain.
func (c Context) AllocPD() (PD, error) {
	var pd handle
	err := errno(C.sdpnet_alloc_pd(handle(c), &pd))
	return PD(pd), err
}

// Dealloc frees the domain.
func (p PD) Dealloc() error { return errno(C.sdpnet_dealloc_pd(handle(p))) }

// Register pins b's pages and gives them keys. The caller keeps b in place (it
// is mapped, or held by a runtime.Pinner) until Deregister.
func (p PD) Register(b []byte, access Access) (MR, error) {
	var mr handle
	var lkey, rkey C.uint32_t
	err := errno(C.sdpnet_reg_mr(handle(p), C.uintptr_t(Address(b)), C.size_t(len(b)), C.int(access), &mr, &lkey, &rkey))
	return MR{Handle: uint64(mr), LKey: LKey(lkey), RKey: RKey(rkey)}, err
}

// Deregister revokes the keys and unpins the pages. It fails while a window is
// bound to the region.
func (m MR) Deregister() error { return errno(C.sdpnet_dereg_mr(handle(m.Handle))) }

// AllocWindow makes a type 2 window, which OpBindWindow binds.
func (p PD) AllocWindow() (MW, error) {
	var mw handle
	var rkey C.uint32_t
	err := errno(C.sdpnet_alloc_mw(handle(p), &mw, &rkey))
	return MW{Handle: uint64(mw), RKey: RKey(rkey)}, err
}

// Dealloc frees the window, and revokes its key if it is bound.
func (w MW) Dealloc() error { return errno(C.sdpnet_dealloc_mw(handle(w.Handle))) }

// isSoftware reports whether the device in a folder of sysfs is made of a network
// interface, as rxe and siw are: it names that as its parent, or sits on no bus.
func isSoftware(path string) bool {
	exists := func(name string) bool { return syscall.Access(path+name, 0) == nil }
	return exists("/parent") || exists("") && !exists("/device")
}
