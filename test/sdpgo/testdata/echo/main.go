// Echo is a server that knows nothing of sdpnet. It prints its address, and echoes on
// every connection until its standard input ends. Any failure of Accept ends it too.
// Given an address, it also sends a byte there each millisecond, as a server sends its log.
//
//	echo [ADDRESS]
package main

import (
	"fmt"
	"io"
	"log"
	"net"
	"os"
	"time"
)

func main() {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(l.Addr())
	go serve(l)
	if len(os.Args) > 1 {
		go report(os.Args[1])
	}
	io.Copy(io.Discard, os.Stdin)
}

func serve(l net.Listener) {
	for {
		c, err := l.Accept()
		if err != nil {
			log.Fatal(err)
		}
		go func() {
			defer c.Close()
			io.Copy(c, c)
		}()
	}
}

func report(address string) {
	c, err := net.Dial("tcp", address)
	for err == nil {
		time.Sleep(time.Millisecond)
		_, err = c.Write([]byte{0})
	}
	log.Fatal(err)
}
