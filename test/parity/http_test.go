//go:build linux

package parity

import (
	"bufio"
	"bytes"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httptrace"
	"net/http/httputil"
	"net/url"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet"
	"github.com/sdpnet/sdpnet/internal/test/testenv"
	"github.com/sdpnet/sdpnet/internal/test/testnet"
)

type transportKey struct{}

// A site is a web server and a client, both on one transport.
type site struct {
	*httptest.Server
	client *http.Client
}

// startSite serves handler by protocol: "http1", "https1", "h2" or "h2c".
func startSite(t *testing.T, network, protocol string, handler http.HandlerFunc) site {
	t.Helper()
	protocols := new(http.Protocols)
	protocols.SetHTTP1(protocol == "http1" || protocol == "https1")
	protocols.SetHTTP2(protocol == "h2")
	protocols.SetUnencryptedHTTP2(protocol == "h2c")
	s := &httptest.Server{
		Listener: listenOn(t, network, testnet.OwnPort(t, network)), EnableHTTP2: protocol == "h2",
		Config: &http.Server{
			Handler: handler, Protocols: protocols, ErrorLog: log.New(io.Discard, "", 0),
			ConnContext: func(ctx context.Context, c net.Conn) context.Context {
				return context.WithValue(ctx, transportKey{}, sdpnet.TransportOf(c).String())
			},
		},
	}
	if protocol == "https1" || protocol == "h2" {
		s.StartTLS()
	} else {
		s.Start()
	}
	t.Cleanup(func() { _ = s.Config.Close() })
	transport := s.Client().Transport.(*http.Transport)
	transport.Protocols = protocols
	transport.DialContext = func(ctx context.Context, _, address string) (net.Conn, error) {
		return testnet.DialContext(ctx, network, address)
	}
	if transport.TLSClientConfig != nil {
		transport.TLSClientConfig.ServerName = "example.com" // the name in httptest's certificate
	}
	t.Cleanup(transport.CloseIdleConnections)
	return site{s, &http.Client{Transport: transport, Timeout: testenv.Patience()}}
}

func onSites(t *testing.T, f func(t *testing.T, network, protocol string)) {
	testenv.AllTransports(t, func(t *testing.T, network string) {
		for _, protocol := range []string{"http1", "https1", "h2", "h2c"} {
			t.Run(protocol, func(t *testing.T) { f(t, network, protocol) })
		}
	})
}

func body(resp *http.Response, err error) (string, error) {
	if err != nil {
		return "", err
	}
	b, err := io.ReadAll(resp.Body)
	return string(b), errors.Join(err, resp.Body.Close())
}

// mirror answers with the request's body, and names the transport in a header.
func mirror(w http.ResponseWriter, r *http.Request) {
	b, err := io.ReadAll(r.Body)
	if err != nil {
		panic(http.ErrAbortHandler)
	}
	w.Header().Set("Transport", r.Context().Value(transportKey{}).(string))
	_, _ = w.Write(b)
}

func (s site) post(network string, id uint32, n int) error {
	data := testnet.Stream{ID: id}.Peek(n)
	resp, err := s.client.Post(s.URL, "", bytes.NewReader(data))
	got, err := body(resp, err)
	if err == nil && (got != string(data) || resp.Header.Get("Transport") != testenv.TransportOf(network)) {
		err = fmt.Errorf("%d bytes came back as %d, with %s and %v", n, len(got), resp.Status, resp.Header)
	}
	return err
}

func TestHTTPRequests(t *testing.T) {
	onSites(t, func(t *testing.T, network, protocol string) {
		s := startSite(t, network, protocol, mirror)
		for i := range 2 {
			var reused bool
			ctx := httptrace.WithClientTrace(t.Context(), &httptrace.ClientTrace{GotConn: func(info httptrace.GotConnInfo) {
				reused = info.Reused
				assert.Equal(t, testenv.TransportOf(network), sdpnet.TransportOf(info.Conn).String())
			}})
			req, err := http.NewRequestWithContext(ctx, http.MethodGet, s.URL, nil)
			require.NoError(t, err)
			resp, err := s.client.Do(req)
			_, err = body(resp, err)
			require.NoError(t, err)
			require.Equal(t, protocol[1] == '2', resp.ProtoMajor == 2)
			require.Equal(t, i > 0, reused)
		}
		var clients []*testnet.Call
		for id := range testenv.Scale[uint32](8, 3) {
			clients = append(clients, testnet.Go(func() (err error) {
				for n := 1; n < testenv.Scale(1<<20, 100<<10) && err == nil; n *= 3 {
					err = s.post(network, id, n)
				}
				return err
			}))
		}
		for _, c := range clients {
			require.NoError(t, c.Wait(t))
		}
	})
}

func TestHTTPCancellationReachesHandler(t *testing.T) {
	onSites(t, func(t *testing.T, network, protocol string) {
		cancelled := make(chan struct{})
		s := startSite(t, network, protocol, func(w http.ResponseWriter, r *http.Request) {
			fmt.Fprint(w, "event")
			w.(http.Flusher).Flush()
			<-r.Context().Done()
			close(cancelled)
		})
		resp, err := s.client.Get(s.URL)
		require.NoError(t, err)
		expect(t, resp.Body, "event")
		require.NoError(t, resp.Body.Close())
		require.NoError(t, testnet.Do(t, func() error { <-cancelled; return nil }))
	})
}

func TestHTTPServeFile(t *testing.T) {
	data := testnet.Stream{}.Peek(testenv.Scale(5<<20, 300<<10) + 1)
	path := filepath.Join(t.TempDir(), "file")
	require.NoError(t, os.WriteFile(path, data, 0o600))
	onSites(t, func(t *testing.T, network, protocol string) {
		s := startSite(t, network, protocol, func(w http.ResponseWriter, r *http.Request) { http.ServeFile(w, r, path) })
		for span, want := range map[string][]byte{"": data, "bytes=1001-200000": data[1001:200001], "bytes=-1": data[len(data)-1:]} {
			req, err := http.NewRequest(http.MethodGet, s.URL, nil)
			require.NoError(t, err)
			req.Header.Set("Range", span)
			got, err := body(s.client.Do(req))
			require.NoError(t, err)
			require.True(t, got == string(want), "range %q differs", span)
		}
	})
}

func TestHTTPShutdown(t *testing.T) {
	onSites(t, func(t *testing.T, network, protocol string) {
		entered, release := make(chan struct{}), make(chan struct{})
		s := startSite(t, network, protocol, func(w http.ResponseWriter, _ *http.Request) {
			close(entered)
			<-release
			fmt.Fprint(w, "finished")
		})
		var got string
		request := testnet.Go(func() (err error) { got, err = body(s.client.Get(s.URL)); return err })
		require.NoError(t, testnet.Do(t, func() error { <-entered; return nil }))
		shutdown := testnet.Go(func() error { return s.Config.Shutdown(t.Context()) }).Blocked(t)
		close(release)
		require.NoError(t, request.Wait(t))
		require.Equal(t, "finished", got)
		s.client.CloseIdleConnections()
		require.NoError(t, shutdown.Wait(t))
		_, err := body(s.client.Get(s.URL))
		require.ErrorContains(t, err, "connection refused")
	})
}

// switchToEcho takes the connection over, as a WebSocket server does.
func switchToEcho(w http.ResponseWriter, r *http.Request) {
	if r.Header.Get("Upgrade") == "" {
		mirror(w, r)
		return
	}
	c, buffered, err := http.NewResponseController(w).Hijack()
	if err != nil {
		panic(err)
	}
	defer c.Close()
	fmt.Fprint(c, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: echo\r\n\r\n")
	_, _ = io.Copy(c, buffered)
}

func checkUpgrade(t *testing.T, network string, s site) {
	t.Helper()
	c := testnet.Dial(t, network, s.Listener.Addr().String())
	write(t, c, "GET / HTTP/1.1\r\nHost: test\r\nConnection: Upgrade\r\nUpgrade: echo\r\n\r\n")
	require.NoError(t, c.SetDeadline(time.Now().Add(testenv.Patience())))
	resp, err := http.ReadResponse(bufio.NewReader(c), nil)
	require.NoError(t, err)
	require.Equal(t, http.StatusSwitchingProtocols, resp.StatusCode)
	require.NoError(t, testnet.RoundTrip(c, 1, 1))
	require.NoError(t, testnet.RoundTrip(c, 2, testenv.Scale(2<<20, 200<<10)))
	require.NoError(t, c.CloseWrite())
	require.Equal(t, io.EOF, readError(t, c))
}

func TestHTTPHijack(t *testing.T) {
	testenv.AllTransports(t, func(t *testing.T, network string) {
		checkUpgrade(t, network, startSite(t, network, "http1", switchToEcho))
	})
}

func TestHTTPReverseProxy(t *testing.T) {
	testenv.AllTransports(t, func(t *testing.T, network string) {
		for _, hops := range [][2]string{{network, network}, {"tcp", network}, {network, "tcp"}} {
			origin := startSite(t, hops[1], "http1", switchToEcho)
			target, err := url.Parse(origin.URL)
			require.NoError(t, err)
			proxy := httputil.NewSingleHostReverseProxy(target)
			proxy.Transport = origin.client.Transport
			front := startSite(t, hops[0], "http1", func(w http.ResponseWriter, r *http.Request) {
				// Otherwise the answer can close the body under the proxy's last Read of it.
				assert.NoError(t, http.NewResponseController(w).EnableFullDuplex())
				proxy.ServeHTTP(w, r)
			})
			for _, n := range []int{0, 100, testenv.Scale(2<<20, 200<<10)} {
				require.NoError(t, front.post(hops[1], 1, n))
			}
			checkUpgrade(t, hops[0], front)
		}
	})
}

// The server answers without reading the body, half-closes, and closes later.
func TestHTTPEarlyAnswerSurvivesUnreadBody(t *testing.T) {
	t.Parallel()
	testenv.AllTransports(t, func(t *testing.T, network string) {
		s := startSite(t, network, "http1", func(w http.ResponseWriter, _ *http.Request) {
			http.Error(w, "too large", http.StatusRequestEntityTooLarge)
		})
		c := testnet.Dial(t, network, s.Listener.Addr().String())
		write(t, c, "POST / HTTP/1.1\r\nHost: test\r\nContent-Length: 1000000000\r\n\r\n")
		err := testnet.Do(t, func() error { return flood(c, new(testnet.Stream)) })
		require.True(t, gone(err), "%v", err)
		got, err := body(http.ReadResponse(bufio.NewReader(c), nil))
		require.NoError(t, err)
		require.Equal(t, "too large\n", got)
	})
}

func TestHTTPServerTimeoutsDropSilentClients(t *testing.T) {
	testenv.AllTransports(t, func(t *testing.T, network string) {
		l := testnet.Listen(t, network)
		server := &http.Server{ReadHeaderTimeout: 20 * time.Millisecond}
		serving := testnet.Go(func() error { return server.Serve(l) })
		require.Equal(t, io.EOF, readError(t, testnet.Dial(t, network, l.Addr().String())))
		require.NoError(t, server.Close())
		require.ErrorIs(t, serving.Wait(t), http.ErrServerClosed)
	})
}

// crypto/tls gives a connection up after a timeout that is not Temporary.
func TestTLSSurvivesReadTimeout(t *testing.T) {
	keys := startSite(t, "tcp", "https1", mirror)
	onPair(t, func(t *testing.T, a, b sdpnet.Conn) {
		client := tls.Client(a, keys.client.Transport.(*http.Transport).TLSClientConfig)
		go testnet.Echo(tls.Server(b, keys.TLS))
		require.NoError(t, testnet.Do(t, client.Handshake))
		require.Equal(t, sdpnet.TransportOf(a), sdpnet.TransportOf(client))
		require.NoError(t, client.SetReadDeadline(time.Now().Add(time.Millisecond)))
		require.ErrorIs(t, readError(t, client), os.ErrDeadlineExceeded)
		require.NoError(t, client.SetReadDeadline(never))
		require.NoError(t, testnet.Do(t, func() error { return testnet.RoundTrip(client, 1, 100_000) }))
		require.NoError(t, client.CloseWrite())
		require.Equal(t, io.EOF, readError(t, client))
	})
}
