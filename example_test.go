//go:build linux

package sdpnet_test

import (
	"bufio"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"expvar"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"os"

	"github.com/sdpnet/sdpnet"
	"github.com/sdpnet/sdpnet/sdphttp"
)

// echo serves l until it is closed.
func echo(l net.Listener) {
	for {
		c, err := l.Accept()
		if err != nil {
			return
		}
		go func() {
			defer c.Close()
			_, _ = io.Copy(c, c)
		}()
	}
}

// Listen and Dial stand in for their namesakes in package net. On one host
// they meet over shared memory.
func Example() {
	l, err := sdpnet.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	defer l.Close()
	go echo(l)

	c, err := sdpnet.Dial("tcp", l.Addr().String())
	if err != nil {
		log.Fatal(err)
	}
	defer c.Close()
	fmt.Fprintln(c, "hello")
	reply, err := bufio.NewReader(c).ReadString('\n')
	if err != nil {
		log.Fatal(err)
	}
	fmt.Printf("%q over %v\n", reply, sdpnet.TransportOf(c))
	// Output: "hello\n" over shm
}

// One HTTP server answers an sdpnet client and an ordinary one on the same port.
func Example_http() {
	l, err := sdpnet.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	defer l.Close()
	type connKey struct{}
	server := &http.Server{
		ConnContext: func(ctx context.Context, c net.Conn) context.Context {
			return context.WithValue(ctx, connKey{}, c)
		},
		Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			fmt.Fprintln(w, "served over", sdpnet.TransportOf(r.Context().Value(connKey{}).(net.Conn)))
		}),
	}
	go func() { _ = server.Serve(l) }()

	fast := &http.Client{Transport: sdphttp.Transport(nil)}
	for _, client := range []*http.Client{fast, http.DefaultClient} {
		resp, err := client.Get("http://" + l.Addr().String())
		if err != nil {
			log.Fatal(err)
		}
		if _, err := io.Copy(os.Stdout, resp.Body); err != nil {
			log.Fatal(err)
		}
		resp.Body.Close()
		client.CloseIdleConnections()
	}
	// Output:
	// served over shm
	// served over tcp
}

// TLS wraps these connections as it does any other, and TransportOf sees
// through it.
func Example_tls() {
	serverConfig, clientConfig := exampleTLSConfigs()

	l, err := sdpnet.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	defer l.Close()
	go echo(tls.NewListener(l, serverConfig))

	raw, err := sdpnet.Dial("tcp", l.Addr().String())
	if err != nil {
		log.Fatal(err)
	}
	c := tls.Client(raw, clientConfig)
	defer func() { _ = c.Close() }()
	fmt.Fprintln(c, "secret")
	reply, err := bufio.NewReader(c).ReadString('\n')
	if err != nil {
		log.Fatal(err)
	}
	fmt.Printf("%q with %s over %v\n", reply, tls.VersionName(c.ConnectionState().Version), sdpnet.TransportOf(c))
	// Output: "secret\n" with TLS 1.3 over shm
}

// exampleTLSConfigs borrows the certificate of package httptest.
func exampleTLSConfigs() (server, client *tls.Config) {
	s := httptest.NewTLSServer(nil)
	defer s.Close()
	roots := x509.NewCertPool()
	roots.AddCert(s.Certificate())
	return &tls.Config{Certificates: s.TLS.Certificates}, &tls.Config{RootCAs: roots, ServerName: "example.com"}
}

// InfoOf tells what a connection has carried.
func ExampleInfoOf() {
	l, err := sdpnet.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	defer l.Close()
	c, err := sdpnet.Dial("tcp", l.Addr().String())
	if err != nil {
		log.Fatal(err)
	}
	defer c.Close()
	fmt.Fprint(c, "hello")

	info := sdpnet.InfoOf(c)
	fmt.Println(info.Transport, "has sent", info.Counters.BytesSent, "bytes")
	// Output: shm has sent 5 bytes
}

// InfoOf also tells why a connection fell back to TCP: here, because the
// server listens with package net.
func ExampleInfoOf_fallback() {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	defer l.Close()
	c, err := sdpnet.Dial("tcp", l.Addr().String())
	if err != nil {
		log.Fatal(err)
	}
	defer c.Close()

	info := sdpnet.InfoOf(c)
	fmt.Println("using", info.Transport)
	for _, p := range info.PassedOver {
		// p.Cause says why, and p.Remedy what would cure it.
		fmt.Println("passed over", p.Transport)
	}
	// Output:
	// using tcp
	// passed over shm
	// passed over rdma
}

// The totals of the process can be published with expvar as they are.
func ExampleReadStats() {
	if expvar.Get("sdpnet") == nil {
		expvar.Publish("sdpnet", expvar.Func(func() any { return sdpnet.ReadStats() }))
	}
	// This is what a reader of /debug/vars would get.
	published := func() (s sdpnet.Stats) {
		if err := json.Unmarshal([]byte(expvar.Get("sdpnet").String()), &s); err != nil {
			log.Fatal(err)
		}
		return s
	}

	plain, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	defer plain.Close()
	before := published()
	c, err := sdpnet.Dial("tcp", plain.Addr().String())
	if err != nil {
		log.Fatal(err)
	}
	defer c.Close()
	fmt.Println("new fallbacks to TCP:", published().Fallbacks-before.Fallbacks)
	// Output: new fallbacks to TCP: 1
}

// Upgrade adds the fast paths to a listener that the program has already.
func ExampleUpgrade() {
	existing, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err != nil {
		log.Fatal(err)
	}
	l, err := sdpnet.Upgrade(existing)
	if err != nil {
		log.Fatal(err)
	}
	defer l.Close()

	for _, dial := range []func(network, address string) (net.Conn, error){sdpnet.Dial, net.Dial} {
		client, err := dial("tcp", l.Addr().String())
		if err != nil {
			log.Fatal(err)
		}
		c, err := l.Accept()
		if err != nil {
			log.Fatal(err)
		}
		fmt.Println("accepted over", sdpnet.TransportOf(c))
		c.Close()
		client.Close()
	}
	// Output:
	// accepted over shm
	// accepted over tcp
}
