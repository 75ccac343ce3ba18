// Package status is the one model of a process's streams, their moves, the causes
// of those, and their counters. It lets other processes read these, as ss does for
// sockets, and lets an operator put streams on TCP.
//
// While it has anything to list, a process listens on the abstract Unix socket
// "@sdpnet-ls/RANDOM". A caller that is the same user or root sends one request and
// is sent one [Process], both as JSON. Nothing is read from any other caller.
//
// No connection is asked anything under a lock of the list, so whoever reads it
// holds up no open or close.
package status
