//go:build !unix

package main

// become stands in for exec, which this system lacks.
func (c command) become() (status int, err error) { return c.run() }
