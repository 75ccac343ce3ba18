// Package rdmacm finds RDMA devices and connects queue pairs, through the RDMA
// connection manager. It knows nothing of what the pairs carry.
//
// The process has one event channel. An [Endpoint] is an identifier on it: a
// listener, or one end of a connection. An endpoint that is bound to an address
// holds that address's [Device] open.
//
// # Locks
//
// devices.mu comes before manager.mu. Neither is held while a handler or an
// [Owner] is called.
package rdmacm
