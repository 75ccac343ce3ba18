//go:build unix

package main

import "syscall"

// become replaces this process with program. It returns only if it fails.
func become(program string, args, env []string) error {
	return syscall.Exec(program, append([]string{program}, args...), env)
}
