package main

import (
	"bytes"
	"context"
	"errors"
	"net"
	"slices"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/sdpnet/sdpnet/internal/bench"
)

func serveGRPC(l net.Listener) error {
	s := grpc.NewServer()
	s.RegisterService(&grpc.ServiceDesc{
		ServiceName: "bench.Echo",
		Methods: []grpc.MethodDesc{{
			MethodName: "Echo",
			Handler: func(_ any, _ context.Context, decode func(any) error, _ grpc.UnaryServerInterceptor) (any, error) {
				msg := new(wrapperspb.BytesValue)
				return msg, decode(msg)
			},
		}},
	}, nil)
	return s.Serve(l)
}

// grpcRate counts the unary calls of l.Conns callers, which share
// one connection as gRPC's callers do.
func grpcRate(ctx context.Context, l bench.Load) (bench.Result, error) {
	conn, err := grpc.NewClient("passthrough:///localhost",
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return l.Dial(ctx) }))
	if err != nil {
		return bench.Result{}, err
	}
	defer func() { _ = conn.Close() }()
	out := wrapperspb.Bytes(bench.Message(l.Size))
	call := func() error {
		in := new(wrapperspb.BytesValue)
		if err := conn.Invoke(ctx, "/bench.Echo/Echo", out, in); err != nil {
			return err
		}
		if !bytes.Equal(in.GetValue(), out.GetValue()) {
			return errors.New("the reply differs from the request")
		}
		return nil
	}
	if err := call(); err != nil {
		return bench.Result{}, err
	}
	return l.Rate(ctx, slices.Repeat([]bench.Op{call}, l.Conns)...)
}
