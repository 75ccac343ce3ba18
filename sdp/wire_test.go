package sdp

import (
	"encoding/hex"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/link"
)

func unhex(s string) []byte {
	b, err := hex.DecodeString(strings.Join(strings.Fields(s), ""))
	if err != nil {
		panic(err)
	}
	return b
}

var (
	sampleHello = Hello{
		Buffers: 22, RecvSize: 0x8010, Port: 0xc001, IPv6: true,
		Nonce:   [16]byte(unhex("000102030405060708090a0b0c0d0e0f")),
		version: 1, caps: capGrow,
	}
	goldenHello = unhex(`00 00 0016 00000038 00000000 00000000
		22 60 00 01 00008010 00008010 c001 0000
		7364706e 01 00 0001 000102030405060708090a0b0c0d0e0f`)
	goldenAck = unhex(`01 00 0016 00000038 00000000 00000000
		22 00 00 01 00008010 00000000 0000 0000
		7364706e 01 00 0001 00000000000000000000000000000000`)
)

func TestGoldenHeader(t *testing.T) {
	h := header{mid: midData, bufs: 0x0102, length: 0x03040506, serial: serial{seq: 0x0708090a, ack: 0x0b0c0d0e}}
	b := make([]byte, headerLen)
	h.put(b)
	require.Equal(t, unhex("ff 00 0102 03040506 0708090a 0b0c0d0e"), b)
	require.Equal(t, h, parseHeader(b))
}

func TestGoldenHandshake(t *testing.T) {
	require.Equal(t, goldenHello, sampleHello.AppendRequest(nil))
	require.Equal(t, goldenAck, sampleHello.AppendAck(nil))

	h, err := ParseHello(append(sampleHello.AppendRequest(nil), make([]byte, 140)...))
	require.NoError(t, err)
	require.Equal(t, sampleHello, h)
	h, err = ParseHelloAck(goldenAck)
	require.NoError(t, err)
	require.Equal(t, Hello{Buffers: 22, RecvSize: 0x8010, version: 1, caps: capGrow}, h)
}

func TestTruncatedHandshake(t *testing.T) {
	for n := range HelloLen {
		_, err := ParseHello(goldenHello[:n])
		require.ErrorIs(t, err, config.RefusedMalformed)
		_, err = ParseHelloAck(goldenAck[:n])
		require.ErrorIs(t, err, config.RefusedMalformed)
	}
}

func TestBadHandshake(t *testing.T) {
	for _, c := range []struct {
		at    int
		value byte
		want  error
	}{
		{0, byte(midHelloAck), config.RefusedMalformed},
		{3, minCredits - 1, config.RefusedMalformed},
		{7, HelloLen - 1, config.RefusedMalformed},
		{16, 0x11, config.RefusedVersion},
		{26, 0, config.RefusedMalformed},
		{32, 'x', config.RefusedVersion},
		{36, 0, config.RefusedVersion},
		{36, version + 1, nil},
		{38, 0xff, nil},
	} {
		b := sampleHello.AppendRequest(nil)
		b[c.at] = c.value
		_, err := ParseHello(b)
		require.ErrorIs(t, err, c.want, "byte %d", c.at)
	}
}

func FuzzHeader(f *testing.F) {
	f.Add(goldenHello, uint32(0))
	f.Add(unhex("ff 00 0006 00000011 00000000 ffffffff"), ^uint32(0))
	f.Add(unhex("02 07 ffff 00000010 00000001 00000000"), uint32(0))
	f.Fuzz(func(t *testing.T, b []byte, start uint32) {
		if len(b) < headerLen {
			return
		}
		h, again := parseHeader(b), make([]byte, headerLen)
		h.put(again)
		again[1] = b[1] // the flags are ignored
		require.Equal(t, b[:headerLen], again)

		w := newWindow(minCredits, minCredits)
		w.skip(start)
		if err := w.accept(h); err != nil {
			require.ErrorIs(t, err, syscall.EPROTO)
			return
		}
		require.Equal(t, serial{seq: start + 1, ack: start}, h.serial)
		require.EqualValues(t, h.bufs, w.credits())
	})
}

func FuzzHandshake(f *testing.F) {
	f.Add(goldenHello)
	f.Add(goldenAck)
	f.Add(goldenHello[:40])
	f.Fuzz(func(t *testing.T, b []byte) {
		for _, kind := range []struct {
			parse  func([]byte) (Hello, error)
			encode func(Hello, []byte) []byte
		}{{ParseHello, Hello.AppendRequest}, {ParseHelloAck, Hello.AppendAck}} {
			h, err := kind.parse(b)
			if err != nil {
				require.ErrorAs(t, err, new(config.Refusal))
				require.ErrorAs(t, err, new(*ProtocolError))
				continue
			}
			require.GreaterOrEqual(t, int(h.Buffers), minCredits)
			require.GreaterOrEqual(t, h.RecvSize, uint32(link.MinRoom))
			again, err := kind.parse(kind.encode(h, nil))
			require.NoError(t, err)
			require.Equal(t, h, again)
		}
	})
}
