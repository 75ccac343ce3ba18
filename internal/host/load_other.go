//go:build !linux

package host

// Overloaded is false off Linux, where there are no links to put off.
func Overloaded() bool { return false }
