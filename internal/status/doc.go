// Package status keeps the list of a process's connections and listeners, and
// counts of what became of them. It lets other processes read these, as ss does
// for sockets.
//
// While it has anything to list, a process listens on the abstract Unix socket
// "@sdpnet-ls/RANDOM". A caller that is the same user or root is sent one
// [Process] as JSON. Nothing is read from the caller.
//
// No connection is asked anything under a lock of this package, so whoever reads
// the list holds up no open or close.
package status
