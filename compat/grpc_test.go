package compat

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	pb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"

	"github.com/sdpnet/sdpnet"
	"github.com/sdpnet/sdpnet/internal/test/testenv"
	"github.com/sdpnet/sdpnet/internal/test/testnet"
)

func TestMain(m *testing.M) { testenv.Main(m, nil) }

// mirror answers with the payloads that it gets.
type mirror struct {
	pb.UnimplementedTestServiceServer
}

func (mirror) UnaryCall(ctx context.Context, in *pb.SimpleRequest) (*pb.SimpleResponse, error) {
	caller, _ := peer.FromContext(ctx)
	if _, ok := caller.Addr.(*net.TCPAddr); !ok {
		return nil, fmt.Errorf("the caller's address is a %T", caller.Addr)
	}
	return &pb.SimpleResponse{Payload: in.Payload}, nil
}

func (mirror) FullDuplexCall(stream pb.TestService_FullDuplexCallServer) error {
	for {
		in, err := stream.Recv()
		if err == nil {
			err = stream.Send(&pb.StreamingOutputCallResponse{Payload: in.Payload})
		}
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil {
			return err
		}
	}
}

func serveGRPC(t *testing.T, l net.Listener) *grpc.Server {
	server := grpc.NewServer()
	pb.RegisterTestServiceServer(server, mirror{})
	go func() { _ = server.Serve(l) }()
	t.Cleanup(server.Stop)
	return server
}

// dialOn dials network, and fails if the connection is on another transport.
func dialOn(ctx context.Context, network, address string) (net.Conn, error) {
	c, err := testnet.DialContext(ctx, network, address)
	if err == nil && sdpnet.TransportOf(c).String() != network {
		return nil, errors.Join(fmt.Errorf("the connection is on %v", sdpnet.TransportOf(c)), c.Close())
	}
	return c, err
}

type grpcRig struct {
	pb.TestServiceClient
	server  *grpc.Server
	address string
	ctx     context.Context
}

func onGRPC(t *testing.T, f func(t *testing.T, network string, r grpcRig)) {
	testenv.Transports(t, func(t *testing.T, network string) {
		l := testnet.Listen(t, network)
		conn, err := grpc.NewClient("passthrough:///"+l.Addr().String(),
			grpc.WithTransportCredentials(insecure.NewCredentials()),
			grpc.WithContextDialer(func(ctx context.Context, address string) (net.Conn, error) {
				return dialOn(ctx, network, address)
			}))
		require.NoError(t, err)
		defer func() { _ = conn.Close() }()
		ctx, cancel := context.WithTimeout(t.Context(), testenv.Patience())
		defer cancel()
		f(t, network, grpcRig{pb.NewTestServiceClient(conn), serveGRPC(t, l), l.Addr().String(), ctx})
	})
}

func payload(id, n int) *pb.Payload { return &pb.Payload{Body: testnet.Stream{ID: uint32(id)}.Peek(n)} }

func (r grpcRig) unary(id, n int, options ...grpc.CallOption) error {
	sent := payload(id, n)
	got, err := r.UnaryCall(r.ctx, &pb.SimpleRequest{Payload: sent}, options...)
	if err == nil && !bytes.Equal(got.Payload.Body, sent.Body) {
		err = fmt.Errorf("a payload of %d bytes came back changed", n)
	}
	return err
}

// open returns a stream that the server has begun to serve.
func (r grpcRig) open(t *testing.T) pb.TestService_FullDuplexCallClient {
	t.Helper()
	stream, err := r.FullDuplexCall(r.ctx)
	require.NoError(t, err)
	exchange(t, stream)
	return stream
}

func exchange(t *testing.T, stream pb.TestService_FullDuplexCallClient) {
	t.Helper()
	require.NoError(t, stream.Send(&pb.StreamingOutputCallRequest{Payload: payload(1, 100)}))
	got, err := stream.Recv()
	require.NoError(t, err)
	require.Equal(t, payload(1, 100).Body, got.Payload.Body)
}

func TestGRPCUnary(t *testing.T) {
	onGRPC(t, func(t *testing.T, _ string, r grpcRig) {
		var callers []*testnet.Call
		for id := range testenv.Scale(32, 4) {
			callers = append(callers, testnet.Go(func() (err error) {
				for n := 1; n < testenv.Scale(2<<20, 200<<10) && err == nil; n *= 3 {
					err = r.unary(id, n)
				}
				return err
			}))
		}
		for _, c := range callers {
			require.NoError(t, c.Wait(t))
		}
	})
}

func TestGRPCStreaming(t *testing.T) {
	onGRPC(t, func(t *testing.T, _ string, r grpcRig) {
		stream, messages := r.open(t), testenv.Scale(600, 100)
		sender := testnet.Go(func() error {
			for i := range messages {
				if err := stream.Send(&pb.StreamingOutputCallRequest{Payload: payload(i, i*i)}); err != nil {
					return err
				}
			}
			return stream.CloseSend()
		})
		for i := range messages {
			got, err := stream.Recv()
			require.NoError(t, err)
			require.True(t, bytes.Equal(payload(i, i*i).Body, got.Payload.Body), "message %d differs", i)
		}
		_, err := stream.Recv()
		require.Equal(t, io.EOF, err)
		require.NoError(t, sender.Wait(t))
	})
}

func TestGRPCGracefulStop(t *testing.T) {
	onGRPC(t, func(t *testing.T, _ string, r grpcRig) {
		stream := r.open(t)
		stopping := testnet.Go(func() error { r.server.GracefulStop(); return nil }).Blocked(t)
		exchange(t, stream)
		require.NoError(t, stream.CloseSend())
		_, err := stream.Recv()
		require.Equal(t, io.EOF, err)
		require.NoError(t, stopping.Wait(t))
		require.Equal(t, codes.Unavailable, status.Code(r.unary(1, 1)))
	})
}

func TestGRPCReconnectsAfterStop(t *testing.T) {
	onGRPC(t, func(t *testing.T, network string, r grpcRig) {
		stream := r.open(t)
		r.server.Stop()
		_, err := stream.Recv()
		require.Equal(t, codes.Unavailable, status.Code(err))

		l, err := testnet.ListenAt(network, r.address)
		require.NoError(t, err)
		serveGRPC(t, l)
		require.NoError(t, r.unary(1, 100, grpc.WaitForReady(true)))
	})
}
