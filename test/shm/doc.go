// Package shm tests what a program sees of shared memory's use of the process:
// its goroutines, synctest bubbles, and limits on memory.
package shm
