// Importer uses both package net and the library, of this version or the released
// one. It serves one connection from each, and relays between the two in both
// directions. It says what the library knows of each connection.
//
//	importer Listen|Upgrade
package main

import (
	"encoding/json"
	"io"
	"log"
	"net"
	"os"

	"github.com/sdpnet/sdpnet"
)

func must[T any](v T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return v
}

func main() {
	out := json.NewEncoder(os.Stdout)
	hooked := must(net.Listen("tcp", "127.0.0.1:0"))
	var own net.Listener
	if os.Args[1] == "Upgrade" {
		own = must(sdpnet.Upgrade(must(net.Listen("tcp", "127.0.0.1:0")).(*net.TCPListener)))
	} else {
		own = must(sdpnet.Listen("tcp", "127.0.0.1:0"))
	}
	must(0, out.Encode([]string{hooked.Addr().String(), own.Addr().String()}))
	a, b := must(hooked.Accept()).(*net.TCPConn), must(own.Accept()).(sdpnet.Conn)
	go func() {
		must(a.ReadFrom(b))
		must(0, a.CloseWrite())
	}()
	must(b.(io.ReaderFrom).ReadFrom(a))
	must(0, b.CloseWrite())
	must(io.ReadAll(os.Stdin))
	stats := sdpnet.ReadStats()

	plain := must((&sdpnet.Dialer{Options: sdpnet.Options{Transports: []sdpnet.Transport{sdpnet.TCP}}}).Dial("tcp", hooked.Addr().String()))
	must(0, out.Encode(map[string]any{
		"Stats": stats, "Transport": sdpnet.TransportOf(a), "Hooked": sdpnet.InfoOf(a), "Own": sdpnet.InfoOf(b),
		"Plain": sdpnet.InfoOf(must(hooked.Accept())), "PlainDialer": sdpnet.TransportOf(plain),
	}))
}
