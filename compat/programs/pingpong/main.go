// Pingpong is an echo server and its client, on package net or on the imported
// library. Beside each other, the two show what the hooks cost.
//
//	pingpong server|client net|sdpnet ADDRESS
package main

import (
	"context"
	"io"
	"log"
	"net"
	"os"

	"github.com/sdpnet/sdpnet"
	"github.com/sdpnet/sdpnet/compat/programs/internal/work"
)

func main() {
	listen, dial := net.Listen, net.Dial
	if os.Args[2] == "sdpnet" {
		listen, dial = sdpnet.Listen, sdpnet.Dial
	}
	if os.Args[1] == "server" {
		l, err := listen("tcp", os.Args[3])
		if err != nil {
			log.Fatal(err)
		}
		log.Fatal(serve(l))
	}
	c, err := dial("tcp", os.Args[3])
	if err == nil {
		err = work.Serve(map[string]work.Operation{"echo": echo(c)})
	}
	if err != nil {
		log.Fatal(err)
	}
}

func serve(l net.Listener) error {
	for {
		c, err := l.Accept()
		if err != nil {
			return err
		}
		go func() {
			defer c.Close()
			for buffer := make([]byte, 4096); ; {
				n, err := c.Read(buffer)
				if err != nil {
					return
				}
				if _, err := c.Write(buffer[:n]); err != nil {
					return
				}
			}
		}()
	}
}

func echo(c net.Conn) work.Operation {
	return func(_ context.Context, _ int, value []byte) (func() error, error) {
		answer := make([]byte, len(value))
		return func() error {
			if _, err := c.Write(value); err != nil {
				return err
			}
			if _, err := io.ReadFull(c, answer); err != nil {
				return err
			}
			return work.Expect(answer, value)
		}, nil
	}
}
