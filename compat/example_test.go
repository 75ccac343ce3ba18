//go:build linux

package compat_test

import (
	"context"
	"fmt"
	"log"
	"net"

	"github.com/prometheus/client_golang/prometheus"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"

	"github.com/sdpnet/sdpnet"
)

// A gRPC server takes an sdpnet listener, and its client a dialer.
func Example_grpc() {
	l, err := sdpnet.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	server := grpc.NewServer()
	defer server.Stop()
	grpc_health_v1.RegisterHealthServer(server, health.NewServer())
	go func() { _ = server.Serve(l) }()

	var dialer sdpnet.Dialer
	conn, err := grpc.NewClient("passthrough:///"+l.Addr().String(),
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(func(ctx context.Context, address string) (net.Conn, error) {
			c, err := dialer.DialContext(ctx, "tcp", address)
			if err == nil {
				fmt.Println("connected over", sdpnet.TransportOf(c))
			}
			return c, err
		}))
	if err != nil {
		log.Fatal(err)
	}
	defer func() { _ = conn.Close() }()

	reply, err := grpc_health_v1.NewHealthClient(conn).Check(context.Background(), &grpc_health_v1.HealthCheckRequest{})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(reply.GetStatus())
	// Output:
	// connected over shm
	// SERVING
}

// statsCollector exports sdpnet's totals, reading them once for each scrape.
type statsCollector struct{}

func (c statsCollector) Describe(ch chan<- *prometheus.Desc) { prometheus.DescribeByCollect(c, ch) }

func (statsCollector) Collect(ch chan<- prometheus.Metric) {
	const gauge, counter = prometheus.GaugeValue, prometheus.CounterValue
	put := func(kind prometheus.ValueType, name, help string, value float64, labels prometheus.Labels) {
		ch <- prometheus.MustNewConstMetric(prometheus.NewDesc("sdpnet_"+name, help, nil, labels), kind, value)
	}
	s := sdpnet.ReadStats()
	put(gauge, "connections", "Connections on a fast path.", float64(s.SHMConns), prometheus.Labels{"path": "shm"})
	put(gauge, "connections", "Connections on a fast path.", float64(s.RDMAConns), prometheus.Labels{"path": "rdma"})
	put(gauge, "buffered_bytes", "Unread data on the heap.", float64(s.BufferedBytes), nil)
	put(gauge, "pinned_bytes", "Memory registered for RDMA.", float64(s.PinnedBytes), nil)
	put(counter, "fallbacks_total", "Dials that fell back to TCP.", float64(s.Fallbacks), nil)
	for path, bytes := range map[string]sdpnet.PathBytes{"tcp": s.Paths.TCP, "shm": s.Paths.SHM, "rdma": s.Paths.RDMA} {
		put(counter, "sent_bytes_total", "Bytes sent, by path.", float64(bytes.Sent), prometheus.Labels{"path": path})
		put(counter, "received_bytes_total", "Bytes received, by path.", float64(bytes.Received), prometheus.Labels{"path": path})
	}
	put(counter, "credit_stalls_total", "Writes that waited for the peer.", float64(s.Counters.CreditStalls), nil)
}

// A collector of a few lines gives Prometheus the totals of the process.
func Example_prometheus() {
	registry := prometheus.NewPedanticRegistry()
	registry.MustRegister(statsCollector{})
	// This is what promhttp.HandlerFor(registry, ...) would serve.
	scrape := func(name, path string) float64 {
		families, err := registry.Gather()
		if err != nil {
			log.Fatal(err)
		}
		for _, f := range families {
			for _, m := range f.GetMetric() {
				if f.GetName() == name && m.GetLabel()[0].GetValue() == path {
					return m.GetCounter().GetValue()
				}
			}
		}
		return 0
	}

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

	const sent = "sdpnet_sent_bytes_total"
	tcp, shm := scrape(sent, "tcp"), scrape(sent, "shm")
	fmt.Fprint(c, "hello") // too little for the stream to move
	fmt.Println("tcp grew by", scrape(sent, "tcp")-tcp, "and shm by", scrape(sent, "shm")-shm)
	// Output: tcp grew by 5 and shm by 0
}
