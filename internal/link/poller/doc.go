// Package poller decides how the process waits for its links.
//
// Sleeping in the kernel and being woken costs a hundred times what a message
// does, so there are two ways to stay awake. A [Spinner] lets a blocked Read or
// Write watch its own link. A poller is a goroutine that watches every [Source]
// of its share that has been busy, and wakes the goroutines that are parked on
// it. There is one poller for every four processors, and each runs only while its
// sources keep it busy.
//
// # The policy
//
// Staying awake must pay for itself. Each Spinner and each poller keeps an
// account. A message that it catches awake adds about what a sleep would have
// cost, and the time that it spent waiting is taken off. One wait may use a fixed
// stake and an eighth of the balance. When the balance is used up, a number of
// waits sleep at once before a new stake is granted. That number grows with each
// stake that is lost in a row, and with the size of the overdraft.
//
// So slow peers, sparse traffic and oversubscribed processors need no rules of
// their own: each empties the account. When nothing moves, nothing here runs.
//
// # Sharing the processors
//
// Half of GOMAXPROCS have a seat for a spinner, and a link spins only if no other has
// wanted its seat since it last did. Whoever stays awake lets other threads run
// (yield.go), and other goroutines, timers and the network (turn.go).
//
// A poller only wakes. The goroutine that was blocked takes the connection's lock and
// parses the messages, unless no call is blocked, or both a Read and a Write are.
//
// # Synctest bubbles
//
// The clock stands still in a testing/synctest bubble, and a goroutine in one
// may be woken only from within it. So nothing spins there, and a source that was
// made there is never given to a poller.
package poller
