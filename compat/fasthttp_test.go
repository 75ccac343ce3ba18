package compat

import (
	"bytes"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/valyala/fasthttp"

	"github.com/sdpnet/sdpnet/internal/test/testenv"
	"github.com/sdpnet/sdpnet/internal/test/testnet"
)

// serveFast serves on network, and returns the address and a client's dial function.
func serveFast(t *testing.T, network string, server *fasthttp.Server) (string, fasthttp.DialFunc) {
	l := testnet.Listen(t, network)
	server.TCPKeepalive = true // it looks for the methods of *net.TCPConn
	go func() { _ = server.Serve(l) }()
	t.Cleanup(func() { require.NoError(t, testnet.Do(t, server.Shutdown)) })
	return l.Addr().String(), func(address string) (net.Conn, error) { return dialOn(t.Context(), network, address) }
}

type doer interface {
	DoTimeout(*fasthttp.Request, *fasthttp.Response, time.Duration) error
}

// ask posts sent, and checks that the answer is want.
func ask(client doer, url string, sent, want []byte) error {
	var req fasthttp.Request
	var resp fasthttp.Response
	req.SetRequestURI(url)
	if sent != nil {
		req.Header.SetMethod(fasthttp.MethodPost)
		req.SetBody(sent)
	}
	err := client.DoTimeout(&req, &resp, testenv.Patience())
	if err == nil && !bytes.Equal(resp.Body(), want) {
		err = fmt.Errorf("status %d with %d bytes, want %d others", resp.StatusCode(), len(resp.Body()), len(want))
	}
	return err
}

func TestFastHTTPRequests(t *testing.T) {
	testenv.Transports(t, func(t *testing.T, network string) {
		address, dial := serveFast(t, network, &fasthttp.Server{Handler: func(ctx *fasthttp.RequestCtx) {
			if ctx.RemoteIP().String() == testenv.Host(t, network) { // 0.0.0.0 unless it is a *net.TCPAddr
				ctx.SetBody(ctx.PostBody())
			}
		}})
		for name, client := range map[string]doer{
			"pooled":    &fasthttp.HostClient{Addr: address, Dial: dial},
			"pipelined": &fasthttp.PipelineClient{Addr: address, Dial: dial},
		} {
			var callers []*testnet.Call
			for id := range testenv.Scale[uint32](16, 3) {
				callers = append(callers, testnet.Go(func() (err error) {
					for n := 1; n < testenv.Scale(2<<20, 200<<10) && err == nil; n *= 3 {
						data := testnet.Stream{ID: id}.Peek(n)
						err = ask(client, "http://"+address, data, data)
					}
					return err
				}))
			}
			for _, c := range callers {
				require.NoError(t, c.Wait(t), name)
			}
		}
	})
}

func TestFastHTTPSendsFile(t *testing.T) {
	dir, data := t.TempDir(), testnet.Stream{}.Peek(testenv.Scale(3<<20, 300<<10))
	require.NoError(t, os.WriteFile(filepath.Join(dir, "file"), data, 0o600))
	testenv.Transports(t, func(t *testing.T, network string) {
		files := &fasthttp.FS{Root: dir, SkipCache: true}
		address, dial := serveFast(t, network, &fasthttp.Server{Handler: files.NewRequestHandler()})
		client := &fasthttp.HostClient{Addr: address, Dial: dial}
		for range 2 {
			require.NoError(t, ask(client, "http://"+address+"/file", nil, data))
		}
	})
}

func TestFastHTTPTimeoutAndShutdown(t *testing.T) {
	testenv.Transports(t, func(t *testing.T, network string) {
		entered, release := make(chan struct{}, 2), make(chan struct{})
		server := &fasthttp.Server{Handler: func(ctx *fasthttp.RequestCtx) {
			entered <- struct{}{}
			<-release
			ctx.SetBodyString("finished")
		}}
		address, dial := serveFast(t, network, server)
		client := &fasthttp.HostClient{Addr: address, Dial: dial}
		held := testnet.Go(func() error { return ask(client, "http://"+address, nil, []byte("finished")) })
		require.NoError(t, testnet.Do(t, func() error { <-entered; return nil }))

		var req fasthttp.Request
		req.SetRequestURI("http://" + address)
		require.ErrorIs(t, client.DoTimeout(&req, new(fasthttp.Response), 20*time.Millisecond), fasthttp.ErrTimeout)

		shutdown := testnet.Go(server.Shutdown).Blocked(t)
		close(release)
		require.NoError(t, held.Wait(t))
		require.NoError(t, shutdown.Wait(t))
	})
}
