//go:build unix

package main

import "syscall"

// become replaces this process with c. It returns only if it fails.
func (c command) become() (status int, err error) {
	return 0, syscall.Exec(c.program, append([]string{c.program}, c.args...), c.env)
}
