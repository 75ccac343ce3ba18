//go:build linux

package main

import (
	"bytes"
	"context"
	"fmt"
	"log"
	"net"
	"net/http"
	"time"

	"github.com/sdpnet/sdpnet/internal/bench"
)

func serveHTTP(l net.Listener, size int) {
	body := bench.Message(size)
	log.Fatal(http.Serve(l, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "application/octet-stream")
		_, _ = w.Write(body) // the client checks what arrives
	})))
}

// httpRate returns the HTTP/1.1 GET requests a second of w.Conns callers, each
// on a connection of its own that is kept alive.
func httpRate(ctx context.Context, dial bench.Dial, w workload, d time.Duration) (float64, error) {
	want := bench.Message(w.Size)
	ops := make([]bench.Op, w.Conns)
	for i := range ops {
		client := &http.Client{Transport: &http.Transport{
			DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) { return dial(ctx) },
		}}
		defer client.CloseIdleConnections()
		var got bytes.Buffer
		ops[i] = func() error {
			resp, err := client.Get("http://localhost/")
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
			return 0, err
		}
	}
	return bench.Rate(ctx, d, ops...)
}
