// Package poller decides how the process waits for its links.
//
// Sleeping in the kernel and being woken costs a hundred times what a message
// does, so there are two ways to stay awake. A [Spinner] lets a blocked Read or
// Write watch its own link. The shared poller, one goroutine for the process,
// lingers on every [Source] that has been busy, and wakes the goroutines that
// are parked on it.
//
// Both are bounded by time, back off when they stop paying, give way to other
// goroutines and processes, and stop altogether while the processors are
// oversubscribed. When nothing moves, nothing here runs.
package poller
