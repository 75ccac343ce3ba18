//go:build linux

package compat

import (
	"context"
	"database/sql"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"slices"
	"testing"

	"github.com/go-sql-driver/mysql"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet"
	"github.com/sdpnet/sdpnet/internal/test/testenv"
	"github.com/sdpnet/sdpnet/internal/test/testnet"
)

// serveMySQL speaks enough of MySQL's protocol to greet a client, and then to
// answer each of its packets with OK.
func serveMySQL(c net.Conn) {
	defer c.Close()
	const protocol41, secureConnection = 1 << 9, 1 << 15
	greeting := slices.Concat(
		[]byte("\x0a8.0.0\x00"), // the versions of the protocol and the server
		[]byte{1, 0, 0, 0},      // the connection's number
		[]byte("12345678\x00"),  // the challenge for the password
		binary.LittleEndian.AppendUint16(nil, protocol41|secureConnection),
		[]byte{45, 2, 0, 0, 0, 0}, // the character set, the status, and no more abilities
		make([]byte, 10),
		[]byte("901234567890\x00"), // the rest of the challenge
	)
	send := func(sequence byte, payload []byte) error {
		_, err := c.Write(append([]byte{byte(len(payload)), 0, 0, sequence}, payload...))
		return err
	}
	var header [4]byte
	for err := send(0, greeting); err == nil; err = send(header[3]+1, []byte{0, 0, 0, 2, 0, 0, 0}) {
		if _, err := io.ReadFull(c, header[:]); err != nil {
			return
		}
		if _, err := io.CopyN(io.Discard, c, int64(binary.LittleEndian.Uint32(header[:])&0xffffff)); err != nil {
			return
		}
	}
}

// The driver reads a pooled connection's descriptor to learn whether the server
// has closed it. Without that, each call on such a connection would fail.
func TestMySQLPoolReplacesClosedConnections(t *testing.T) {
	const size = 10
	onFastPaths(t, func(t *testing.T, transport string) {
		l, err := sdpnet.Listen("tcp", testnet.AnyPort(t, transport))
		require.NoError(t, err)
		defer l.Close()
		dialed, accepted := make(chan net.Conn, 4*size), make(chan net.Conn, 4*size)
		go func() {
			for c, err := l.Accept(); err == nil; c, err = l.Accept() {
				accepted <- c
				go serveMySQL(c)
			}
		}()
		config := mysql.NewConfig()
		config.Addr, config.Logger = l.Addr().String(), new(mysql.NopLogger)
		config.DialFunc = func(ctx context.Context, network, address string) (net.Conn, error) {
			c, err := new(sdpnet.Dialer).DialContext(ctx, network, address)
			dialed <- c
			return c, err
		}
		connector, err := mysql.NewConnector(config)
		require.NoError(t, err)
		db := sql.OpenDB(connector)
		defer func() { _ = db.Close() }() // the server may have gone first
		db.SetMaxIdleConns(size)

		// callEach takes size connections from the pool at once, and makes calls on each.
		callEach := func(calls int) {
			for range size {
				c, err := db.Conn(t.Context())
				require.NoError(t, err)
				defer func() { _ = c.Close() }() // which only returns it to the pool
				for range calls {
					require.NoError(t, testnet.Do(t, func() error { _, err := c.ExecContext(t.Context(), "DO 1"); return err }))
				}
			}
		}
		callEach(1)
		var pooled []net.Conn
		for range size {
			pooled = append(pooled, <-dialed)
		}
		testenv.Eventually(t, func() error {
			callEach(5)
			for _, c := range pooled {
				if info := sdpnet.InfoOf(c); !testnet.Moved(c) || info.Sending.String() != transport {
					return fmt.Errorf("a pooled connection is not on %s: %+v", transport, info)
				}
			}
			return nil
		})
		require.Empty(t, dialed, "the pool has dropped a connection that was open")

		for range size {
			require.NoError(t, (<-accepted).Close())
		}
		for _, c := range pooled { // the news takes a moment, as on TCP
			testnet.AwaitHangUp(t, c)
		}
		for range size {
			require.NoError(t, testnet.Do(t, func() error { _, err := db.Exec("DO 1"); return err }))
		}
		require.Len(t, dialed, 1)
	})
}
