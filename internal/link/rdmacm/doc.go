// Package rdmacm finds RDMA devices and connects queue pairs, through the RDMA
// connection manager. It knows nothing of what the pairs carry.
//
// An [Endpoint] is an identifier of the connection manager: a listener, or one end
// of a connection. One that is bound to an address holds that address's [Device]
// open. The endpoints of a [Scope] share an event channel and its goroutine, which
// go with the last of them.
//
// # Locks
//
// devices.mu comes before manager.mu. Neither is held while a handler or an
// [Owner] is called.
package rdmacm
