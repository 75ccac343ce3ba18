//go:build sdprun && linux

// Engine is the library as sdprun's shim calls it, built as a shared library. The shim,
// in ../shim, loads it only into a process that has a connection worth moving.
//
// The program keeps its sockets, and its registrations with the kernel stay as it made
// them. The engine adds what the kernel cannot know: that a link has bytes. The program's
// own threads look for those, and sleep on the trunks' direct bells.
//
// # Locks
//
// In order: conn.ending, set.mu, the stream's, and then conn.mu or bells.
package main

func main() {}
