package main

import (
	"bytes"
	"context"
	"fmt"
	"net"
	"net/http"
	"path"
	"strings"

	"github.com/sdpnet/sdpnet/internal/bench"
)

func serveHTTP(l net.Listener, size int) error {
	body := bench.Message(size)
	return http.Serve(l, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "application/octet-stream")
		_, _ = w.Write(body) // the client checks what arrives
	}))
}

// httpRate counts the HTTP/1.1 GET requests of l.Conns callers, each
// on a connection of its own that is kept alive.
func httpRate(ctx context.Context, l bench.Load, address string) (bench.Result, error) {
	want, url := bench.Message(l.Size), "http://"+strings.TrimPrefix(path.Base(address), "@")
	ops := make([]bench.Op, l.Conns)
	for i := range ops {
		client := &http.Client{Transport: &http.Transport{
			DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) { return l.Dial(ctx) },
		}}
		defer client.CloseIdleConnections()
		var got bytes.Buffer
		ops[i] = func() error {
			resp, err := client.Get(url)
			if err != nil {
				return err
			}
			defer resp.Body.Close()
			got.Reset()
			if _, err := got.ReadFrom(resp.Body); err != nil {
				return err
			}
			if !bytes.Equal(got.Bytes(), want) {
				return fmt.Errorf("wrong body, with status %s", resp.Status)
			}
			return nil
		}
		if err := ops[i](); err != nil {
			return bench.Result{}, err
		}
	}
	return l.Rate(ctx, ops...)
}
