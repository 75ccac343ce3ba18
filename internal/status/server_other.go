//go:build !linux

package status

import "context"

type server struct{}

func startServer() *server { return &server{} }
func (*server) stop()      {}

// List returns nothing: there are fast connections only on Linux.
func List(context.Context) ([]Process, error) { return nil, nil }

// ListEverywhere returns nothing either.
func ListEverywhere(context.Context) ([]Process, error) { return nil, nil }

var _ = describe
