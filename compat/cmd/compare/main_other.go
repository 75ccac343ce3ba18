//go:build !linux

package main

import "log"

func main() { log.Fatal("compare: shared memory needs Linux") }
