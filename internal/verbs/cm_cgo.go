//go:build linux && cgo

package verbs

/*
#include "shim.h"
*/
import "C"

import (
	"math/bits"
	"net/netip"
	"time"
	"unsafe"
)

// CreateEventChannel makes a channel and returns its descriptor, which stays
// the library's. With no device the error is ENODEV.
func CreateEventChannel() (EventChannel, int, error) {
	var ch handle
	var fd C.int
	err := errno(C.sdpnet_create_event_channel(&ch, &fd))
	return EventChannel(ch), int(fd), err
}

// Destroy frees the channel.
func (ch EventChannel) Destroy() { C.sdpnet_destroy_event_channel(handle(ch)) }

// NextEvent fetches and acknowledges an event. If the descriptor is
// non-blocking and there is none, the error is EAGAIN. It may change the state
// of the QP of any ID on the channel.
func (ch EventChannel) NextEvent() (Event, error) {
	var e C.struct_sdpnet_cm_event
	if err := errno(C.sdpnet_cm_event(handle(ch), &e)); err != nil {
		return Event{}, err
	}
	return Event{
		Type:        EventType(e._type),
		Status:      int(e.status),
		ID:          ID(e.id),
		Listener:    ID(e.listener),
		QPNum:       uint32(e.qp_num),
		Data:        C.GoBytes(unsafe.Pointer(&e.data[0]), C.int(e.len)),
		ReadsServed: uint8(e.responder_resources),
		ReadsSent:   uint8(e.initiator_depth),
	}, nil
}

// CreateID makes an ID whose events arrive on the channel.
func (ch EventChannel) CreateID(space PortSpace) (ID, error) {
	var id handle
	err := errno(C.sdpnet_create_id(handle(ch), C.int(space), &id))
	return ID(id), err
}

// Destroy frees the ID. It rejects or disconnects what is still open.
func (id ID) Destroy() error { return errno(C.sdpnet_destroy_id(handle(id))) }

// Route returns the ID's device and addresses.
func (id ID) Route() Route {
	var ctx handle
	var port C.uint8_t
	var addr C.struct_abi_rdma_addr
	C.sdpnet_read_id(handle(id), &ctx, &port, &addr)
	return Route{Context: Context(ctx), Port: uint8(port), Local: decodeAddr(bytesOf(&addr.src_storage)), Remote: decodeAddr(bytesOf(&addr.dst_storage))}
}

func bytesOf(s *C.struct_sockaddr_storage) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(s)), C.sizeof_struct_sockaddr_storage)
}

func flag(on bool) C.int {
	if on {
		return 1
	}
	return 0
}

// SetV6Only says, before Bind, whether an IPv6 wildcard leaves IPv4 out.
func (id ID) SetV6Only(on bool) error { return errno(C.sdpnet_set_v6only(handle(id), flag(on))) }

// SetTrafficClass gives the ID's packets a type of service, before ResolveRoute
// or Listen.
func (id ID) SetTrafficClass(class uint8) error {
	return errno(C.sdpnet_set_tos(handle(id), C.uint8_t(class)))
}

// SetAckTimeout makes the QP resend after 4.096 µs times 2 to the exponent.
func (id ID) SetAckTimeout(exponent uint8) error {
	return errno(C.sdpnet_set_ack_timeout(handle(id), C.uint8_t(exponent)))
}

// Bind gives the ID a local address, and so a device unless it is a wildcard.
// A zone must be an interface's index.
func (id ID) Bind(addr netip.AddrPort) error {
	var s C.struct_sockaddr_storage
	encodeAddr(bytesOf(&s), addr)
	return errno(C.sdpnet_bind(handle(id), &s))
}

// Listen starts the ConnectRequest events.
func (id ID) Listen(backlog int) error { return errno(C.sdpnet_listen(handle(id), C.int(backlog))) }

// ResolveAddr starts the search for the peer, which ends in AddrResolved or
// AddrError. A zone must be an interface's index.
func (id ID) ResolveAddr(remote netip.AddrPort, timeout time.Duration) error {
	var s C.struct_sockaddr_storage
	encodeAddr(bytesOf(&s), remote)
	return errno(C.sdpnet_resolve_addr(handle(id), &s, C.int(timeout.Milliseconds())))
}

// ResolveRoute starts the search for a path, which ends in RouteResolved or
// RouteError.
func (id ID) ResolveRoute(timeout time.Duration) error {
	return errno(C.sdpnet_resolve_route(handle(id), C.int(timeout.Milliseconds())))
}

// PathMTU is the most payload in a packet of a request's or a resolved ID's path.
// It is zero on iWARP.
func (id ID) PathMTU() int {
	if code := C.sdpnet_path_mtu(handle(id)); code > 0 {
		return 128 << (code & 7)
	}
	return 0
}

// PathGIDs are the two ends of a request's or a resolved ID's path. They are zero on iWARP.
func (id ID) PathGIDs() (ours, theirs [16]byte) {
	var both [32]byte
	C.sdpnet_path_gids(handle(id), (*C.uint8_t)(&both[0]))
	return [16]byte(both[:]), [16]byte(both[16:])
}

// CopyPath takes the place of ResolveRoute. It gives the ID the path of another,
// whose PathMTU is not zero, with an MTU that is a power of two from 256 to 4096.
func (id ID) CopyPath(from ID, mtu int) error {
	return errno(C.sdpnet_copy_path(handle(id), handle(from), C.int(bits.Len(uint(mtu))-8)))
}

// CreateQP gives the ID its queue pair, ready for receives to be posted.
func (id ID) CreateQP(c QPConfig) (QPInfo, error) {
	limits := C.struct_abi_ibv_qp_cap{max_send_wr: C.uint32_t(c.Sends), max_send_sge: 1, max_inline_data: C.uint32_t(c.Inline)}
	if c.SRQ == 0 {
		limits.max_recv_wr, limits.max_recv_sge = C.uint32_t(c.Recvs), 1
	}
	var qp handle
	var num C.uint32_t
	err := errno(C.sdpnet_create_qp(handle(id), handle(c.PD), handle(c.CQ), handle(c.SRQ), &limits, &qp, &num))
	return QPInfo{QP: QP(qp), Num: uint32(num), Inline: int(limits.max_inline_data)}, err
}

// DetachQP makes the ID forget its queue pair, so that the pair can be destroyed
// while events still arrive. It must not run beside the channel's NextEvent.
func (id ID) DetachQP() { C.sdpnet_detach_qp(handle(id)) }

// Connect sends the request.
func (id ID) Connect(p ConnParam) error { return id.handshake(false, p) }

// Accept answers a ConnectRequest.
func (id ID) Accept(p ConnParam) error { return id.handshake(true, p) }

func (id ID) handshake(accept bool, p ConnParam) error {
	param := C.struct_abi_rdma_conn_param{
		private_data_len:    C.uint8_t(len(p.Data)),
		responder_resources: C.uint8_t(p.ReadsServed),
		initiator_depth:     C.uint8_t(p.ReadsSent),
		retry_count:         C.uint8_t(p.Retries),
		rnr_retry_count:     C.uint8_t(p.RNRRetries),
		qp_num:              C.uint32_t(p.QPNum),
	}
	return errno(C.sdpnet_connect(handle(id), flag(accept), &param, (*C.uint8_t)(unsafe.SliceData(p.Data))))
}

// Reject refuses a ConnectRequest, with at most 148 bytes of private data.
func (id ID) Reject(data []byte) error {
	return errno(C.sdpnet_reject(handle(id), (*C.uint8_t)(unsafe.SliceData(data)), C.uint8_t(len(data))))
}

// Establish tells the connection manager that data has overtaken the last
// message of the handshake.
func (id ID) Establish() error { return errno(C.sdpnet_establish(handle(id))) }

// Disconnect tells the peer, or answers it. Unsent requests are lost.
func (id ID) Disconnect() error { return errno(C.sdpnet_disconnect(handle(id))) }
