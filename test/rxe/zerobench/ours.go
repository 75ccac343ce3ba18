package main

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"time"

	"github.com/sdpnet/sdpnet"
	"github.com/sdpnet/sdpnet/internal/bench"
	"github.com/sdpnet/sdpnet/test/rxe/internal/pair"
)

// An order says what the sender is about to write. The receiver answers the last
// transfer with its count of registrations.
type order struct{ Size, Count uint64 }

// The threshold is the only setting that is not the default: small sizes would be copied.
func (c column) options() sdpnet.Options {
	return sdpnet.Options{ZeroCopy: c.mode, ZeroCopyThreshold: 1}
}

// memory is one end's buffer, which it keeps while the size stays the same.
type memory struct {
	bytes  []byte
	buffer *sdpnet.Buffer
}

func (m *memory) resize(c column, size int) (err error) {
	if len(m.bytes) == size {
		return nil
	}
	if m.buffer != nil {
		m.buffer.Free()
	}
	if c.heap {
		m.bytes = make([]byte, size)
	} else if m.buffer, err = sdpnet.NewBuffer(size); err != nil {
		return err
	} else {
		m.bytes = m.buffer.Bytes()
	}
	clear(m.bytes)
	return nil
}

// A job tells the second process to be the receiver of a column.
type job struct {
	Host   string
	Column int
}

func receive(j job, parent *bench.Parent) error {
	col := columns[j.Column]
	l, err := (&sdpnet.ListenConfig{Options: col.options()}).Listen(context.Background(), "rdma", net.JoinHostPort(j.Host, "0"))
	if err != nil {
		return err
	}
	defer l.Close()
	if err := parent.Send(l.Addr().String()); err != nil {
		return err
	}
	c, err := l.Accept()
	if err != nil {
		return err
	}
	defer c.Close()
	var m memory
	for {
		var o order
		if err := binary.Read(c, binary.BigEndian, &o); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		if err := m.resize(col, int(o.Size)); err != nil {
			return err
		}
		before := sdpnet.ReadStats().Registrations
		for i := range o.Count {
			if _, err := io.ReadFull(c, m.bytes); err != nil {
				return err
			}
			if m.bytes[0] != byte(i) || m.bytes[o.Size-1] != byte(i) {
				return fmt.Errorf("transfer %d has the wrong bytes", i)
			}
		}
		if err := binary.Write(c, binary.BigEndian, sdpnet.ReadStats().Registrations-before); err != nil {
			return err
		}
	}
}

// sender is this process's end of one column's connection.
type sender struct {
	column
	receiver *bench.Peer
	conn     net.Conn
	memory
}

func startSender(index int) (*sender, error) {
	receiver, err := bench.StartJob(context.Background(), job{*host, index})
	if err != nil {
		return nil, err
	}
	s := &sender{column: columns[index], receiver: receiver}
	var address string
	if err := receiver.Receive(&address); err != nil {
		return nil, err
	}
	if s.conn, err = (&sdpnet.Dialer{Options: s.options(), Timeout: pair.Patience}).Dial("rdma", address); err != nil {
		return nil, receiver.Explain(err)
	}
	return s, nil
}

func (s *sender) stop() {
	s.conn.Close()
	if err := s.receiver.Stop(); err != nil {
		fmt.Fprintf(os.Stderr, "zerobench: the receiver of %s: %v\n", s.name, err)
	}
}

// measure warms up first, so that buffers have grown and the cache is filled.
func (s *sender) measure(size int) (result, error) {
	if err := s.resize(s.column, size); err != nil {
		return result{}, err
	}
	if err := s.conn.SetDeadline(time.Now().Add(pair.Patience)); err != nil {
		return result{}, err
	}
	if _, err := s.run(max(transfers(size)/8, 2)); err != nil {
		return result{}, err
	}
	return s.run(transfers(size))
}

func (s *sender) run(count int) (result, error) {
	size := len(s.bytes)
	before, start := sdpnet.ReadStats(), time.Now()
	if err := binary.Write(s.conn, binary.BigEndian, order{uint64(size), uint64(count)}); err != nil {
		return result{}, err
	}
	for i := range count {
		s.bytes[0], s.bytes[size-1] = byte(i), byte(i)
		if _, err := s.conn.Write(s.bytes); err != nil {
			return result{}, err
		}
	}
	var theirs uint64
	if err := binary.Read(s.conn, binary.BigEndian, &theirs); err != nil {
		return result{}, err
	}
	elapsed, after, n := time.Since(start), sdpnet.ReadStats(), float64(count)
	return result{
		rate:          n * float64(size) / 1e6 / elapsed.Seconds(),
		copied:        float64(size) - float64(after.Counters.BytesNotCopied-before.Counters.BytesNotCopied)/n,
		registrations: float64(after.Registrations-before.Registrations+theirs) / n,
	}, nil
}
