//go:build linux && cgo

package verbs

/*
#cgo noescape sdpnet_post
#cgo nocallback sdpnet_post
#cgo noescape sdpnet_post_srq
#cgo nocallback sdpnet_post_srq
#cgo noescape sdpnet_poll_cq
#cgo nocallback sdpnet_poll_cq
#include "shim.h"
*/
import "C"

import (
	"syscall"
	"unsafe"
)

// CreateCompChannel makes a channel and returns its descriptor, which stays the
// library's.
func (c Context) CreateCompChannel() (CompChannel, int, error) {
	var ch handle
	var fd C.int
	err := errno(C.sdpnet_create_comp_channel(handle(c), &ch, &fd))
	return CompChannel(ch), int(fd), err
}

// Destroy frees the channel.
func (ch CompChannel) Destroy() error { return errno(C.sdpnet_destroy_comp_channel(handle(ch))) }

// NextEvent fetches and acknowledges one wake-up. If the descriptor is
// non-blocking and there is none, the error is EAGAIN.
func (ch CompChannel) NextEvent() error { return errno(C.sdpnet_cq_event(handle(ch))) }

// CreateCQ makes a queue of at least n entries. The interrupt vector is taken
// modulo the number that the device has.
func (c Context) CreateCQ(n int, ch CompChannel, vector int) (CQ, error) {
	var cq handle
	err := errno(C.sdpnet_create_cq(handle(c), C.int(n), handle(ch), C.unsigned(vector), &cq))
	return CQ(cq), err
}

// Resize gives the queue at least n entries, and keeps those that it holds.
func (q CQ) Resize(n int) error { return errno(C.sdpnet_resize_cq(handle(q), C.int(n))) }

// Destroy frees the queue.
func (q CQ) Destroy() error { return errno(C.sdpnet_destroy_cq(handle(q))) }

// Arm asks for one wake-up, at the next completion that is added.
func (q CQ) Arm() error { return errno(C.sdpnet_arm_cq(handle(q))) }

// Poll moves completions into wc, and returns how many.
func (q CQ) Poll(wc []WC) (int, error) {
	n := C.sdpnet_poll_cq(handle(q), (*C.struct_abi_ibv_wc)(unsafe.Pointer(unsafe.SliceData(wc))), C.int(len(wc)))
	if n < 0 {
		return 0, syscall.EIO
	}
	return int(n), nil
}

// CreateSRQ makes a shared receive queue with room for n buffers.
func (p PD) CreateSRQ(n int) (SRQ, error) {
	var srq handle
	err := errno(C.sdpnet_create_srq(handle(p), C.uint32_t(n), &srq))
	return SRQ(srq), err
}

// Arm asks for one SRQLowWater event, when fewer than limit buffers are left.
func (s SRQ) Arm(limit int) error { return errno(C.sdpnet_arm_srq(handle(s), C.uint32_t(limit))) }

// Destroy frees the queue.
func (s SRQ) Destroy() error { return errno(C.sdpnet_destroy_srq(handle(s))) }

// Post adds buffers, as one chain.
func (s SRQ) Post(recvs []RecvWR) error {
	return errno(C.sdpnet_post_srq(handle(s), (*C.struct_sdpnet_recv)(unsafe.Pointer(unsafe.SliceData(recvs))), C.int(len(recvs))))
}

// Post adds a chain of receives and then a chain of sends. Either may be empty.
// After an error, some of the requests may have been posted.
func (q QP) Post(recvs []RecvWR, sends []SendWR) error {
	return errno(C.sdpnet_post(handle(q),
		(*C.struct_sdpnet_recv)(unsafe.Pointer(unsafe.SliceData(recvs))), C.int(len(recvs)),
		(*C.struct_sdpnet_send)(unsafe.Pointer(unsafe.SliceData(sends))), C.int(len(sends))))
}

// CreateLoneQP makes the smallest queue pair with that much inline data, which belongs to
// no ID. It is in the INIT state, so it can be made to Fail.
func (p PD) CreateLoneQP(cq CQ, inline int) (QPInfo, error) {
	var qp handle
	var num C.uint32_t
	granted := C.uint32_t(inline)
	err := errno(C.sdpnet_create_lone_qp(handle(p), handle(cq), &granted, &qp, &num))
	return QPInfo{QP: QP(qp), Num: uint32(num), Inline: int(granted)}, err
}

// Fail moves the pair to the error state, which flushes its requests.
func (q QP) Fail() error { return errno(C.sdpnet_fail_qp(handle(q))) }

// SetRNRTimer sets how long a connected peer waits after it has found no
// receive buffer, in InfiniBand's encoding.
func (q QP) SetRNRTimer(code uint8) error {
	return errno(C.sdpnet_set_rnr_timer(handle(q), C.uint8_t(code)))
}

// Destroy frees the pair, which ID.DetachQP has taken from its ID. Afterwards
// the device touches none of the memory of its requests.
func (q QP) Destroy() error { return errno(C.sdpnet_destroy_qp(handle(q))) }
