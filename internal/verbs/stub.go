//go:build !linux || !cgo

package verbs

import (
	"net/netip"
	"time"
)

// Built says whether this build can have RDMA.
const Built = false

// This build has no RDMA. The *_cgo.go files document these functions.

func Load() error                                                         { return ErrNotBuilt }
func Devices() ([]Device, error)                                          { return nil, ErrNotBuilt }
func (Context) Query() (DeviceAttr, error)                                { return DeviceAttr{}, ErrNotBuilt }
func (Context) QueryPort(port uint8) (PortAttr, error)                    { return PortAttr{}, ErrNotBuilt }
func (Context) FDs() (command, async int)                                 { return -1, -1 }
func (Context) NextEvent() (AsyncEvent, error)                            { return AsyncEvent{}, ErrNotBuilt }
func (Context) AllocPD() (PD, error)                                      { return 0, ErrNotBuilt }
func (PD) Dealloc() error                                                 { return ErrNotBuilt }
func (PD) Register(b []byte, access Access) (MR, error)                   { return MR{}, ErrNotBuilt }
func (MR) Deregister() error                                              { return ErrNotBuilt }
func (PD) AllocWindow() (MW, error)                                       { return MW{}, ErrNotBuilt }
func (MW) Dealloc() error                                                 { return ErrNotBuilt }
func (Context) CreateCompChannel() (CompChannel, int, error)              { return 0, 0, ErrNotBuilt }
func (CompChannel) Destroy() error                                        { return ErrNotBuilt }
func (CompChannel) NextEvent() error                                      { return ErrNotBuilt }
func (Context) CreateCQ(n int, ch CompChannel, vector int) (CQ, error)    { return 0, ErrNotBuilt }
func (CQ) Resize(n int) error                                             { return ErrNotBuilt }
func (CQ) Destroy() error                                                 { return ErrNotBuilt }
func (CQ) Arm() error                                                     { return ErrNotBuilt }
func (CQ) Poll(wc []WC) (int, error)                                      { return 0, ErrNotBuilt }
func (PD) CreateSRQ(n int) (SRQ, error)                                   { return 0, ErrNotBuilt }
func (SRQ) Arm(limit int) error                                           { return ErrNotBuilt }
func (SRQ) Destroy() error                                                { return ErrNotBuilt }
func (SRQ) Post(recvs []RecvWR) error                                     { return ErrNotBuilt }
func (QP) Post(recvs []RecvWR, sends []SendWR) error                      { return ErrNotBuilt }
func (QP) Fail() error                                                    { return ErrNotBuilt }
func (QP) SetRNRTimer(code uint8) error                                   { return ErrNotBuilt }
func (QP) Destroy() error                                                 { return ErrNotBuilt }
func CreateEventChannel() (EventChannel, int, error)                      { return 0, 0, ErrNotBuilt }
func (EventChannel) Destroy()                                             {}
func (EventChannel) NextEvent() (Event, error)                            { return Event{}, ErrNotBuilt }
func (EventChannel) CreateID(space PortSpace) (ID, error)                 { return 0, ErrNotBuilt }
func (ID) Destroy() error                                                 { return ErrNotBuilt }
func (ID) Route() Route                                                   { return Route{} }
func (ID) SetV6Only(on bool) error                                        { return ErrNotBuilt }
func (ID) SetTrafficClass(class uint8) error                              { return ErrNotBuilt }
func (ID) SetAckTimeout(exponent uint8) error                             { return ErrNotBuilt }
func (ID) Bind(addr netip.AddrPort) error                                 { return ErrNotBuilt }
func (ID) Listen(backlog int) error                                       { return ErrNotBuilt }
func (ID) ResolveAddr(remote netip.AddrPort, timeout time.Duration) error { return ErrNotBuilt }
func (ID) ResolveRoute(timeout time.Duration) error                       { return ErrNotBuilt }
func (ID) CreateQP(c QPConfig) (QPInfo, error)                            { return QPInfo{}, ErrNotBuilt }
func (ID) DetachQP()                                                      {}
func (ID) Connect(p ConnParam) error                                      { return ErrNotBuilt }
func (ID) Accept(p ConnParam) error                                       { return ErrNotBuilt }
func (ID) Reject(data []byte) error                                       { return ErrNotBuilt }
func (ID) Establish() error                                               { return ErrNotBuilt }
func (ID) Disconnect() error                                              { return ErrNotBuilt }
func (ID) PathMTU() int                                                   { return 0 }
func (ID) CopyPath(from ID, mtu int) error                                { return ErrNotBuilt }
func (PD) CreateLoneQP(cq CQ, inline int) (QPInfo, error)                 { return QPInfo{}, ErrNotBuilt }
func (ID) PathGIDs() (ours, theirs [16]byte)                              { return }
func OnReadable(fd int, f func()) error                                   { return ErrNotBuilt }
