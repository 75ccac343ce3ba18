// Package inspect keeps the list of a process's fast connections and listeners,
// and lets other processes read it, as ss does for sockets.
//
// While it has any, a process listens on the abstract Unix socket
// "@sdpnet-ls/RANDOM". A caller that is the same user or root is sent one
// [Process] as JSON. Nothing is read from the caller.
package inspect
