//go:build !linux

package main

import "errors"

var errNotLinux = errors.New("only Linux is supported")

func install(string) error          { return errNotLinux }
func preload(string) error          { return errNotLinux }
func become(string, []string) error { return errNotLinux }
