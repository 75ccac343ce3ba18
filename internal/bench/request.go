package bench

import (
	"encoding/binary"
	"errors"
	"fmt"
)

// MaxSize is the largest message that a client may ask for by default.
const MaxSize = 1 << 20

const (
	magic      = "SDPBEN1"
	requestLen = len(magic) + 1 + 4
)

type kind uint8

const (
	kindEcho kind = 1 + iota
	kindSink
	kindSource
)

type request struct {
	kind kind
	size int
}

func (r request) append(b []byte) []byte {
	b = append(b, magic...)
	b = append(b, byte(r.kind))
	return binary.BigEndian.AppendUint32(b, uint32(r.size))
}

func parseRequest(b [requestLen]byte, maxSize int) (request, error) {
	if string(b[:len(magic)]) != magic {
		return request{}, errors.New("not a benchmark request of this version")
	}
	k, size := kind(b[len(magic)]), binary.BigEndian.Uint32(b[len(magic)+1:])
	if k < kindEcho || k > kindSource {
		return request{}, fmt.Errorf("unknown workload %d", k)
	}
	if size == 0 || int64(size) > int64(maxSize) {
		return request{}, fmt.Errorf("message size %d is outside 1 to %d", size, maxSize)
	}
	return request{k, int(size)}, nil
}

// patternAt is byte i of a message. The upper bits of i take part so that a
// stream which slips by a multiple of 256 bytes shows too.
func patternAt(i int) byte { return byte(i + i>>8 + i>>16 + 1) }

// Message returns the payload that the workloads send.
func Message(size int) []byte {
	b := make([]byte, size)
	for i := range b {
		b[i] = patternAt(i)
	}
	return b
}
