//go:build !linux

package status

import "context"

func startServer() (stop func()) { return func() {} }

// Ask returns nothing: there are fast connections only on Linux.
func Ask(context.Context, Query) ([]Process, error) { return nil, nil }
