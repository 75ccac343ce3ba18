//go:build !linux

package main

func hostChecks() []check {
	return []check{{"build", statusFail, version() + ": shared memory and RDMA need Linux", ""}}
}
