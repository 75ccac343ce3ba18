// Package cpu gives the processor hints that Go has no words for. Each is a
// no-op where it is not implemented.
package cpu
