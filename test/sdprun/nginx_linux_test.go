package sdprun

import (
	"bytes"
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet"
)

const nginxConfig = `daemon off; worker_processes 2; pid nginx.pid; error_log stderr warn; events {}
http {
	access_log off; sendfile on; keepalive_requests 1000000;
	upstream go { server 127.0.0.1:%[2]s; keepalive 8; keepalive_requests 1000000; }
	server {
		listen 127.0.0.1:%[1]s;
		location /large { root .; }
		location /pid { return 200 $pid; }
		location / { proxy_pass http://go; proxy_http_version 1.1; proxy_set_header Connection ""; }
	}
}`

func TestNginx(t *testing.T) {
	dir, port, backendPort := openFolder(t), newPort(), newPort()
	large := make([]byte, 64<<20)
	rand.Read(large)
	require.NoError(t, os.WriteFile(filepath.Join(dir, "large"), large, 0o644))
	require.NoError(t, os.WriteFile(filepath.Join(dir, "nginx.conf"), fmt.Appendf(nil, nginxConfig, port, backendPort), 0o644))

	backend, err := sdpnet.Listen("tcp", "127.0.0.1:"+backendPort)
	require.NoError(t, err)
	var proxiedOnLinks atomic.Int64
	server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if sdpnet.InfoOf(r.Context().Value(connKey{}).(sdpnet.Conn)).Receiving == sdpnet.SHM {
			proxiedOnLinks.Add(1)
		}
		fmt.Fprint(w, r.URL.Path)
	}), ConnContext: withConn}
	go func() { _ = server.Serve(backend) }()
	defer func() { _ = server.Close() }()
	nginx := start(t, shimmed("nginx", "-p", dir, "-c", "nginx.conf", "-e", "stderr"))
	awaitSign(t, port)

	t.Run("reloads under load", func(t *testing.T) {
		// A spare connection that has sent nothing would keep an old worker for a minute.
		web := &http.Client{Transport: &http.Transport{DialContext: new(sdpnet.Dialer).DialContext, MaxIdleConnsPerHost: 4, MaxConnsPerHost: 4}}
		defer web.CloseIdleConnections()
		var callers sync.WaitGroup
		var done atomic.Bool
		defer callers.Wait()
		defer done.Store(true)
		for range 4 {
			callers.Go(func() {
				for !done.Load() {
					path := "/" + rand.Text()
					response, err := web.Get("http://127.0.0.1:" + port + path)
					if !assert.NoError(t, err) {
						return
					}
					body, err := io.ReadAll(response.Body)
					assert.NoError(t, err)
					assert.Equal(t, path, string(body))
				}
			})
		}
		for range 3 {
			before := proxiedOnLinks.Load()
			eventually(t, "both legs have moved", func() bool { return proxiedOnLinks.Load() > before+500 && onLinks(t, "nginx") > 0 })
			workers := childrenOf(nginx)
			require.NoError(t, nginx.Process.Signal(syscall.SIGHUP))
			eventually(t, "the old workers have gone", func() bool { return !strings.Contains(" "+childrenOf(nginx), " "+strings.Fields(workers)[0]+" ") })
		}
		require.Zero(t, onLinks(t, nginx.Process.Pid), "the master has loaded the engine")
	})

	get := func(t *testing.T, c client, path string) []byte {
		_, err := fmt.Fprintf(c, "GET %s HTTP/1.1\r\nHost: x\r\n\r\n", path)
		require.NoError(t, err)
		response, err := http.ReadResponse(c.Reader, nil)
		require.NoError(t, err)
		defer response.Body.Close()
		body, err := io.ReadAll(response.Body)
		require.NoError(t, err)
		return body
	}
	t.Run("a large file, and a kill", func(t *testing.T) {
		var moved uint64
		for try := 0; moved == 0; try++ { // a reader that is held up at the start gets it all by TCP
			require.Less(t, try, 10, "the file does not take the link")
			c := dial(t, port)
			c.moveUp(t, func() { get(t, c, "/pid") })
			before := sdpnet.InfoOf(c.Conn).Paths.SHM.Received
			require.True(t, bytes.Equal(large, get(t, c, "/large")))
			moved = sdpnet.InfoOf(c.Conn).Paths.SHM.Received - before
		}
		t.Logf("%d%% of the file took the link", 100*moved/uint64(len(large)))

		c := dial(t, port)
		c.moveUp(t, func() { get(t, c, "/pid") })
		worker, err := strconv.Atoi(string(get(t, c, "/pid")))
		require.NoError(t, err)
		require.NotContains(t, nginx.String(), "[alert]")
		require.NoError(t, syscall.Kill(worker, syscall.SIGKILL))
		_, err = c.ReadByte()
		require.ErrorIs(t, err, io.EOF)
		c = dial(t, port)
		c.moveUp(t, func() { get(t, c, "/pid") })
	})
}

func childrenOf(p *process) string {
	text, _ := os.ReadFile(fmt.Sprintf("/proc/%[1]d/task/%[1]d/children", p.Process.Pid))
	return string(text)
}

type connKey struct{}

func withConn(ctx context.Context, c net.Conn) context.Context {
	return context.WithValue(ctx, connKey{}, c)
}
