//go:build !linux

package sdpnet

import "io"

func (*conn) fillFrom(io.Reader) (int64, bool, error) { return 0, false, nil }
func (*conn) drainTo(io.Writer) (int64, bool, error)  { return 0, false, nil }
