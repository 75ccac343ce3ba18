//go:build !sdpnet_moves

package stream

import "github.com/sdpnet/sdpnet/sdp"

func (*Stream) moveAtRandom(*sdp.Leg) {}
