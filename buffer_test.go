package sdpnet_test

import (
	"fmt"
	"io"
	"log"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet"
)

func TestBuffer(t *testing.T) {
	for _, n := range []int{0, 1, 100_000} {
		b, err := sdpnet.NewBuffer(n)
		require.NoError(t, err)
		require.Equal(t, make([]byte, n), b.Bytes())
		require.Equal(t, n, cap(b.Bytes()))
		clear(b.Bytes())
		b.Free()
		require.Nil(t, b.Bytes())
		b.Free()
	}
	_, err := sdpnet.NewBuffer(-1)
	require.Error(t, err)
}

func ExampleNewBuffer() {
	l, err := sdpnet.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	defer l.Close()
	go func() {
		c, err := sdpnet.Dial("tcp", l.Addr().String())
		if err != nil {
			log.Fatal(err)
		}
		defer c.Close()
		if _, err := c.Write(make([]byte, 1<<20)); err != nil {
			log.Fatal(err)
		}
	}()
	c, err := l.Accept()
	if err != nil {
		log.Fatal(err)
	}
	defer c.Close()

	// Keep a buffer for many calls: over RDMA it is registered only once.
	buf, err := sdpnet.NewBuffer(1 << 20)
	if err != nil {
		log.Fatal(err)
	}
	defer buf.Free()
	fmt.Println(io.ReadFull(c, buf.Bytes()))
	// Output: 1048576 <nil>
}
