// Package verbs calls libibverbs and librdmacm. It is the module's only cgo.
//
// The libraries are opened at run time by Load, so one binary runs with or
// without them, and building needs no headers: abi.h declares the part of their
// ABI that is used, and a test compares it with the real headers. Without cgo,
// or off Linux, Load fails and nothing else may be called.
//
// Handles are addresses of the libraries' own objects. They are not counted or
// checked: the caller destroys each once, after its last use, and users before
// what they use. Errors are bare syscall.Errno values.
//
// QP.Post, SRQ.Post, CQ.Poll and CQ.Arm are the data path. Each is one cgo call
// and allocates nothing.
package verbs
