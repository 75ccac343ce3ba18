package verbs

import (
	"errors"
	"net/netip"
	"strconv"
	"sync/atomic"
)

// ErrNotBuilt is Load's error in a build that has no cgo or is not for Linux.
var ErrNotBuilt = errors.New("RDMA needs Linux and a build with cgo")

// Handles to the libraries' objects. Zero is none.
type (
	// Context is an open device.
	Context uintptr
	// PD is a protection domain.
	PD uintptr
	// CompChannel delivers the wake-ups of armed completion queues.
	CompChannel uintptr
	// CQ is a completion queue.
	CQ uintptr
	// SRQ is a shared receive queue.
	SRQ uintptr
	// QP is a reliable connected queue pair.
	QP uintptr
	// EventChannel delivers the connection manager's events.
	EventChannel uintptr
	// ID is the connection manager's counterpart of a socket.
	ID uintptr
)

// LKey lets our own device use registered memory.
type LKey uint32

// RKey lets a peer use registered memory.
type RKey uint32

// Next is the key for a window's next bind. Keys repeat after 256 binds.
func (k RKey) Next() RKey { return k&^0xff | (k+1)&0xff }

// MR is a registered memory region.
type MR struct {
	Handle uint64
	LKey   LKey
	RKey   RKey
}

// MW is a type 2 memory window.
type MW struct {
	Handle uint64
	RKey   RKey // the key before the first bind
}

// Access says what a region or window allows. Local reading always is.
type Access uint32

// The access flags.
const (
	LocalWrite  Access = 1 << 0
	RemoteWrite Access = 1 << 1
	RemoteRead  Access = 1 << 2
	WindowBind  Access = 1 << 4
)

// Op is what a SendWR does.
type Op uint32

// The operations of a send queue.
const (
	OpWrite           Op = 0
	OpSend            Op = 2
	OpRead            Op = 4
	OpLocalInvalidate Op = 7
	OpBindWindow      Op = 8
	OpSendInvalidate  Op = 9
)

// SendFlags modify a SendWR.
type SendFlags uint32

// The send flags.
const (
	Fence    SendFlags = 1 << 0 // wait for earlier RDMA reads
	Signaled SendFlags = 1 << 1 // complete even on success
	Inline   SendFlags = 1 << 3 // copy the bytes during Post; LKey is not used
)

// SendWR is a work request for a send queue.
type SendWR struct {
	ID         uint64
	Addr       uint64 // the local bytes; for OpBindWindow, those to expose
	RemoteAddr uint64 // OpRead, OpWrite
	MW, MR     uint64 // OpBindWindow: the handles
	Len        uint32
	LKey       LKey
	RKey       RKey   // the peer's key, the key to invalidate, or the window's new key
	Access     Access // OpBindWindow
	Op         Op
	Flags      SendFlags
}

// RecvWR is a buffer for one incoming message.
type RecvWR struct {
	ID   uint64
	Addr uint64
	Len  uint32
	LKey LKey
}

// WC is a work completion, laid out as struct ibv_wc. Unless Status is Success,
// only ID, Status, VendorErr and QPNum are valid.
type WC struct {
	ID        uint64
	Status    Status
	opcode    uint32
	VendorErr uint32
	Len       uint32
	rkey      RKey
	QPNum     uint32
	_         uint32
	flags     uint32
	_         [4]uint16
}

const (
	wcWithInvalidate = 1 << 3

	// Soft-RoCE hands over the kernel's flag for the same. To libibverbs that bit
	// means a good IP checksum, which no reliable connection reports.
	wcKernelWithInvalidate = 1 << 2

	wcRecv = 1 << 7
)

// IsSend reports whether a receive completed with a Send. If not, an RDMA write
// with immediate data has used up the request, and left its buffer as it was.
func (w *WC) IsSend() bool { return w.opcode == wcRecv }

// Invalidated returns the key that a received message revoked, if it did.
func (w *WC) Invalidated() (RKey, bool) {
	return w.rkey, w.flags&(wcWithInvalidate|wcKernelWithInvalidate) != 0
}

// Status is the outcome of a work request.
type Status uint32

// The statuses that callers tell apart.
const (
	Success           Status = 0
	LocalLengthError  Status = 1
	Flushed           Status = 5
	RemoteAccessError Status = 10
	RetryExceeded     Status = 12
	ResponseTimeout   Status = 20
)

var statusText = [...]string{
	"success", "message longer than its buffer", "local queue pair error", "local EE context error",
	"local protection error", "work request flushed", "memory window bind error", "bad response",
	"local access error", "peer found the request invalid", "remote access error", "remote operation error",
	"no answer from the peer", "peer has no receive buffer", "local RDD violation", "invalid RD request",
	"peer aborted the operation", "invalid EE context number", "invalid EE context state", "fatal error",
	"response timeout", "general error",
}

func (s Status) String() string {
	if s < Status(len(statusText)) {
		return statusText[s]
	}
	return "status " + strconv.FormatUint(uint64(s), 10)
}

// DeviceAttr is a device's identity and limits.
type DeviceAttr struct {
	Name, Firmware string
	Path           string // its folder in sysfs
	GUID           uint64
	Vendor         uint32
	Software       bool // rxe or siw
	IWARP          bool
	Vectors        int // interrupts, for completion queues
	Ports          int

	MaxMRSize                    uint64
	MaxQP, MaxQPWR, MaxCQE       int
	MaxMR, MaxMW                 int
	MaxSRQ, MaxSRQWR             int
	MaxReadsServed, MaxReadsSent int // RDMA reads outstanding on one QP

	Windows        bool // type 2 memory windows
	SendInvalidate bool // the memory management extensions
}

// PortState is the logical state of a port.
type PortState int

// PortActive is the only state that carries traffic.
const PortActive PortState = 4

func (s PortState) String() string {
	if names := [...]string{"unknown", "down", "init", "armed", "active", "deferred"}; s >= 0 && int(s) < len(names) {
		return names[s]
	}
	return "unknown"
}

// PortAttr is the state of one port.
type PortAttr struct {
	State      PortState
	MTU        int
	MaxMessage uint32
	Ethernet   bool
}

// Device describes one of the host's devices.
type Device struct {
	DeviceAttr
	PortAttrs []PortAttr // port 1 comes first
	Err       error      // why it could not be opened; then only Name and Path are set
}

// AsyncType is the kind of an AsyncEvent.
type AsyncType int

// The asynchronous events that callers act on.
const (
	CQError        AsyncType = 0
	QPFatal        AsyncType = 1
	QPRequestError AsyncType = 2
	QPAccessError  AsyncType = 3
	CommEstablish  AsyncType = 4
	DeviceFatal    AsyncType = 8
	PortUp         AsyncType = 9
	PortDown       AsyncType = 10
	SRQError       AsyncType = 14
	SRQLowWater    AsyncType = 15
	QPLastReceive  AsyncType = 16
)

// AsyncEvent is news from a device that belongs to no work request.
type AsyncEvent struct {
	Type   AsyncType
	Object uintptr // the CQ, SRQ or QP; only to compare, since it may be gone. Or a port's number
	QPNum  uint32  // for a QP's events
}

// QPConfig describes a queue pair. Each request has one buffer.
type QPConfig struct {
	PD           PD
	CQ           CQ  // for both queues
	SRQ          SRQ // if set, Recvs is not used
	Sends, Recvs int
	Inline       int
}

// QPInfo describes a queue pair that was created.
type QPInfo struct {
	QP     QP
	Num    uint32
	Inline int // what was granted, which may be less than was asked
}

// PortSpace is a set of port numbers of the connection manager.
type PortSpace int

// The port spaces. They have nothing to do with the IP stack's ports.
const (
	SpaceTCP PortSpace = 0x0106
	SpaceUDP PortSpace = 0x0111
)

// EventType is the kind of an Event.
type EventType int

// The connection manager's events.
const (
	AddrResolved    EventType = 0
	AddrError       EventType = 1
	RouteResolved   EventType = 2
	RouteError      EventType = 3
	ConnectRequest  EventType = 4
	ConnectResponse EventType = 5 // in place of Established, for an ID with no QP
	ConnectError    EventType = 6
	Unreachable     EventType = 7
	Rejected        EventType = 8
	Established     EventType = 9
	Disconnected    EventType = 10
	DeviceRemoval   EventType = 11
	AddrChange      EventType = 14
)

// Event is a copy of an event of the connection manager, already acknowledged.
type Event struct {
	Type     EventType
	Status   int // a negated errno, or for Rejected the transport's reason
	ID       ID  // for ConnectRequest a new one, which the caller must destroy
	Listener ID
	Data     []byte // private data, perhaps padded with zeros

	// For ConnectRequest and Established, the peer's queue pair, and its limits seen from our side.
	QPNum                  uint32
	ReadsServed, ReadsSent uint8
}

// ConnParam is one side's part of a handshake.
type ConnParam struct {
	Data                   []byte // at most 56 bytes to connect, and 196 to accept
	ReadsServed, ReadsSent uint8  // responder resources and initiator depth
	Retries, RNRRetries    uint8
	QPNum                  uint32 // only for an ID that has no QP
}

// Route is where an ID is bound and connected, as far as that is known.
type Route struct {
	Context       Context // librdmacm's; valid while an ID is bound to the device
	Port          uint8
	Local, Remote netip.AddrPort // a zone is an interface's index
}

// QueueBytes counts the memory that cards have pinned for the process's queues.
// Whoever makes a queue keeps it up.
var QueueBytes atomic.Int64
