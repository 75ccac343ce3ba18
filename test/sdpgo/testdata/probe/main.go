// Probe is a program that knows nothing of sdpnet. It gets one connection in the
// given way, and echoes single bytes until a zero. Then it echoes the rest by
// the given means.
//
//	probe WAY MEANS [ADDRESS]
package main

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"runtime"
	"strings"
	"syscall"
	"time"
)

func check(err error) {
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func must[T any](v T, err error) T {
	check(err)
	return v
}

// The connection is made before main, as some packages make theirs.
var conn = connect(os.Args[1])

func connect(way string) *net.TCPConn {
	var l *net.TCPListener
	switch way {
	case "Dial":
		return must(net.Dial("tcp", os.Args[3])).(*net.TCPConn)
	case "DialTCP":
		return must(net.DialTCP("tcp", nil, must(net.ResolveTCPAddr("tcp", os.Args[3]))))
	case "Listen":
		l = must(net.Listen("tcp", "127.0.0.1:0")).(*net.TCPListener)
	case "ListenTCP":
		l = must(net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)}))
	case "FileListener":
		l = must(net.FileListener(os.NewFile(3, "listener"))).(*net.TCPListener)
	}
	fmt.Println(l.Addr())
	return must(l.AcceptTCP())
}

func main() {
	for b := []byte{1}; b[0] != 0; {
		must(io.ReadFull(conn, b))
		must(conn.Write(b))
	}
	switch os.Args[2] {
	case "Copy":
		must(io.Copy(conn, conn))
	case "Buffers":
		all := must(io.ReadAll(conn))
		must((&net.Buffers{all[:1], all[1:999], all[999:]}).WriteTo(conn))
	case "File.ReadFrom,File.WriteTo":
		f := scratchFile()
		must(f.ReadFrom(conn))
		must(f.Seek(0, io.SeekStart))
		must(f.WriteTo(conn))
	case "WriteTo,ReadFrom":
		f := scratchFile()
		must(conn.WriteTo(f))
		must(f.Seek(0, io.SeekStart))
		must(conn.ReadFrom(f))
	case "SpliceUnix":
		ends := must(syscall.Socketpair(syscall.AF_UNIX, syscall.SOCK_STREAM, 0))
		in, out := must(net.FileConn(os.NewFile(uintptr(ends[0]), ""))), must(net.FileConn(os.NewFile(uintptr(ends[1]), "")))
		relay(in.(*net.UnixConn), out)
	case "SpliceTCP": // to a connection that has no stream
		l := must(net.Listen("tcp", "127.0.0.1:0"))
		in := must(net.FileConn(must(must(net.Dial("tcp", l.Addr().String())).(*net.TCPConn).File())))
		relay(in.(*net.TCPConn), must(l.Accept()))
	case "RawConn.Read":
		must(io.Copy(conn, raw{must(conn.SyscallConn())}))
	case "RawConn.Read, counted":
		before := readCalls()
		must(io.CopyBuffer(struct{ io.Writer }{conn}, raw{must(conn.SyscallConn())}, make([]byte, 100)))
		fmt.Fprintln(os.Stderr, "calls of read:", readCalls()-before)
	case "RawConn.Read, mixed":
		echoInsideRawRead(must(conn.SyscallConn()))
	case "RawConn.Write":
		must(io.Copy(raw{must(conn.SyscallConn())}, conn))
	case "File":
		other := must(net.FileConn(must(conn.File())))
		check(conn.Close())
		must(io.Copy(other, other))
		return
	case "Options":
		check(conn.SetNoDelay(false))
		check(must(conn.SyscallConn()).Control(func(fd uintptr) {
			if must(syscall.GetsockoptInt(int(fd), syscall.IPPROTO_TCP, syscall.TCP_NODELAY)) != 0 {
				check(errors.New("SetNoDelay did not reach the socket"))
			}
		}))
		must(io.Copy(conn, conn))
		check(conn.Close())
		for _, err := range []error{conn.SetNoDelay(true), conn.SetDeadline(time.Now()), conn.CloseWrite(), conn.Close()} {
			if !errors.Is(err, net.ErrClosed) {
				check(fmt.Errorf("after Close: %v", err))
			}
		}
		return
	case "Forget":
		must(io.Copy(conn, conn))
		conn = nil
		go func() {
			for range time.Tick(10 * time.Millisecond) {
				runtime.GC()
			}
		}()
		must(io.ReadAll(os.Stdin))
		return
	}
	check(conn.Close())
}

func scratchFile() *os.File {
	f := must(os.CreateTemp("", "probe"))
	check(os.Remove(f.Name()))
	return f
}

// relay echoes through a second connection, whose ends are in and out.
func relay(in interface {
	net.Conn
	CloseWrite() error
}, out net.Conn) {
	go func() {
		must(io.CopyN(in, conn, 5000))
		must(io.Copy(in, conn))
		check(in.CloseWrite())
	}()
	must(io.Copy(conn, out))
}

// raw moves bytes with system calls of its own.
// readCalls returns how many system calls of the read family the process has made.
func readCalls() (n int) {
	_, rest, _ := strings.Cut(string(must(os.ReadFile("/proc/self/io"))), "syscr:")
	must(fmt.Sscan(rest, &n))
	return n
}

// echoInsideRawRead has one callback that mostly calls only syscall.Read, on a buffer on its
// stack, but now and then uses the descriptor in other ways. The deadline must still work.
func echoInsideRawRead(raw syscall.RawConn) {
	var calls int
	var got []byte
	var ended bool
	callback := func(fd uintptr) bool {
		var buf [500]byte
		var n int
		var err error
		if calls++; calls%7 == 0 {
			n, _, err = syscall.Recvfrom(int(fd), buf[:], 0)
		} else {
			n, err = syscall.Read(int(fd), buf[:])
		}
		if err == syscall.EAGAIN {
			return false
		}
		got, ended = append(got[:0], buf[:must(n, err)]...), n == 0
		if calls%5 == 0 && n > 0 {
			got = got[max(first(syscall.Write(int(fd), got)), 0):]
		}
		return true
	}
	for i := 0; !ended; i++ {
		if i%101 == 100 {
			check(conn.SetReadDeadline(time.Unix(1, 0)))
			if err := raw.Read(callback); !errors.Is(err, os.ErrDeadlineExceeded) {
				check(fmt.Errorf("after the deadline: %v", err))
			}
			check(conn.SetReadDeadline(time.Time{}))
		}
		check(raw.Read(callback))
		must(conn.Write(got))
	}
}

func first(n int, _ error) int { return n }

type raw struct{ conn syscall.RawConn }

func (r raw) Read(p []byte) (n int, err error) {
	check(r.conn.Read(func(fd uintptr) bool {
		n, err = syscall.Read(int(fd), p)
		return err != syscall.EAGAIN
	}))
	if check(err); n == 0 {
		return 0, io.EOF
	}
	return n, nil
}

func (r raw) Write(p []byte) (done int, err error) {
	err = r.conn.Write(func(fd uintptr) bool {
		for done < len(p) {
			n, err := syscall.Write(int(fd), p[done:])
			if err == syscall.EAGAIN {
				return false
			}
			done += must(n, err)
		}
		return true
	})
	return done, err
}
