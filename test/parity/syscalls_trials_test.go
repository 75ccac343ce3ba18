//go:build linux

package parity

import (
	"io"
	"net"
	"os"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/test/testenv"
	"github.com/sdpnet/sdpnet/internal/test/testnet"
)

// readingTrials run inside Control, and inside RawConn.Read.
var readingTrials = map[string]func(r *trial){
	"nothing to read": func(r *trial) {
		r.receive(1, 0)
		r.with(func(fd int) { r.note(poll(fd, unix.POLLIN|unix.POLLRDHUP, 0)) })
		r.goesOn()
	},
	"FIONREAD": func(r *trial) {
		r.pending("hello world")
		r.read(r.a, 6)
		r.with(func(fd int) { r.note(unix.IoctlGetInt(fd, unix.SIOCINQ)) })
		r.read(r.a, 5)
		r.goesOn()
	},
	"MSG_PEEK": func(r *trial) {
		r.pending("hello world")
		r.receive(5, unix.MSG_PEEK)
		r.receive(100, unix.MSG_PEEK)
		r.read(r.a, 11)
		r.goesOn()
	},
	"recv and then Read": func(r *trial) {
		r.pending("hello world")
		r.receive(6, 0)
		r.read(r.a, 5)
		r.goesOn()
	},
	"Read and then recv": func(r *trial) {
		r.write(r.b, "hello world")
		r.read(r.a, 6)
		r.await(unix.POLLIN)
		r.receive(100, 0)
		r.goesOn()
	},
	"MSG_WAITALL": func(r *trial) {
		r.pending("hello world")
		r.receive(6, unix.MSG_WAITALL)
		r.receive(100, unix.MSG_WAITALL) // the socket does not block
		r.goesOn()
	},
	"MSG_TRUNC": func(r *trial) {
		r.pending("hello world")
		r.with(func(fd int) { n, _, err := unix.Recvfrom(fd, make([]byte, 6), unix.MSG_TRUNC); r.note(n, err) })
		r.read(r.a, 5)
		r.goesOn()
	},
	"readv": func(r *trial) {
		r.pending("hello world")
		parts := [][]byte{make([]byte, 2), make([]byte, 4)}
		r.with(func(fd int) { r.note(unix.Readv(fd, parts)) })
		r.note(parts)
		r.read(r.a, 5)
		r.goesOn()
	},
	"splice out": func(r *trial) {
		r.pending("hello world")
		withPipe(func(from, to *os.File) {
			r.with(func(fd int) { r.note(unix.Splice(fd, nil, int(to.Fd()), nil, 6, unix.SPLICE_F_NONBLOCK)) })
			to.Close()
			r.note(io.ReadAll(from))
		})
		r.read(r.a, 5)
		r.goesOn()
	},
	"the peer's FIN": func(r *trial) {
		r.pending("last")
		r.note(r.b.CloseWrite())
		r.receive(100, 0)
		r.await(unix.POLLRDHUP)
		r.receive(100, 0)
		r.write(r.a, "answer")
		r.read(r.b, 6)
	},
	"a Write inside": func(r *trial) {
		r.with(func(int) { r.write(r.a, "inside") })
		r.read(r.b, 6)
		r.goesOn()
	},
	"CloseRead inside": func(r *trial) {
		r.with(func(int) { r.note(r.a.CloseRead()) })
		r.read(r.a, 1)
		r.write(r.a, "still")
		r.read(r.b, 5)
	},
}

// writingTrials run inside Control, and inside RawConn.Write.
var writingTrials = map[string]func(r *trial){
	"write": func(r *trial) {
		r.sandwich(func(fd int) (int, error) { return unix.Write(fd, []byte("two ")) })
	},
	"writev": func(r *trial) {
		r.sandwich(func(fd int) (int, error) { return unix.Writev(fd, [][]byte{[]byte("tw"), []byte("o ")}) })
	},
	"MSG_MORE": func(r *trial) {
		r.sandwich(func(fd int) (int, error) { return unix.SendmsgN(fd, []byte("two "), nil, nil, unix.MSG_MORE) })
	},
	"sendfile": func(r *trial) {
		file := must(os.CreateTemp(r.dir, ""))
		defer file.Close()
		must(file.WriteString("two "))
		r.sandwich(func(fd int) (int, error) { return unix.Sendfile(fd, int(file.Fd()), new(int64), 4) })
	},
	"splice in": func(r *trial) {
		withPipe(func(from, to *os.File) {
			must(to.WriteString("two "))
			r.sandwich(func(fd int) (int, error) {
				n, err := unix.Splice(int(from.Fd()), nil, fd, nil, 4, 0)
				return int(n), err
			})
		})
	},
	"a write to a waiting Read": func(r *trial) {
		var got [3]byte
		reader := testnet.Go(func() error { _, err := io.ReadFull(r.b, got[:]); return err })
		time.Sleep(5 * time.Millisecond)
		r.with(func(fd int) { r.note(unix.Write(fd, []byte("two"))) })
		r.note(reader.Err(), got)
		r.goesOn()
	},
	"room to write": func(r *trial) {
		r.write(r.a, "hello")
		r.await(unix.POLLOUT)
		r.read(r.b, 5)
		r.until("SIOCOUTQ", func(fd int) bool { n, err := unix.IoctlGetInt(fd, unix.SIOCOUTQ); return n == 0 && err == nil })
		r.goesOn()
	},
	"SHUT_WR": func(r *trial) {
		r.write(r.a, "last")
		r.with(func(fd int) { r.note(unix.Shutdown(fd, unix.SHUT_WR)) })
		r.write(r.a, "too late")
		r.read(r.b, 100)
		r.write(r.b, "answer")
		r.read(r.a, 6)
	},
	"SHUT_RDWR": func(r *trial) {
		r.write(r.a, "last")
		r.with(func(fd int) { r.note(unix.Shutdown(fd, unix.SHUT_RDWR)) })
		r.read(r.a, 1)
		r.write(r.a, "too late")
		r.read(r.b, 100)
	},
	"CloseWrite inside": func(r *trial) {
		r.write(r.a, "one ")
		r.with(func(fd int) {
			r.note(unix.Write(fd, []byte("two")))
			r.note(r.a.CloseWrite())
		})
		r.read(r.b, 100)
		r.write(r.b, "answer")
		r.read(r.a, 6)
	},
	"a Read inside": func(r *trial) {
		r.write(r.b, "inside")
		r.with(func(int) { r.read(r.a, 6) })
		r.goesOn()
	},
}

// nestedTrials run inside all three.
var nestedTrials = map[string]func(r *trial){
	"setters inside": func(r *trial) {
		r.with(func(int) {
			r.note(r.a.SetDeadline(never), r.a.SetNoDelay(true), r.a.SetKeepAlive(true), r.a.SetLinger(-1), r.a.SetReadBuffer(1<<20))
		})
		r.goesOn()
	},
	"Control inside": func(r *trial) {
		r.with(func(int) { r.set(unix.IPPROTO_TCP, unix.TCP_QUICKACK, 1) })
		r.goesOn()
	},
	"a bare CloseWrite inside": func(r *trial) {
		r.write(r.a, "last")
		r.with(func(int) { r.note(r.a.CloseWrite()) })
		r.read(r.b, 100)
	},
	"after Close": func(r *trial) {
		r.note(r.a.Close())
		r.with(func(int) { r.note("entered") })
	},
	"after the deadline": func(r *trial) {
		r.note(r.a.SetDeadline(longAgo))
		r.with(func(int) { r.note("entered") })
		r.note(r.a.SetDeadline(never))
		r.goesOn()
	},
}

// controlTrials run inside Control, which always has the TCP socket itself.
var controlTrials = map[string]func(r *trial){
	"what it is": func(r *trial) {
		r.with(func(fd int) {
			for _, option := range []int{unix.SO_DOMAIN, unix.SO_TYPE, unix.SO_PROTOCOL, unix.SO_ERROR} {
				r.note(unix.GetsockoptInt(fd, unix.SOL_SOCKET, option))
			}
			r.note(must(unix.GetsockoptTCPInfo(fd, unix.IPPROTO_TCP, unix.TCP_INFO)).State)
			r.note(must(unix.Getsockname(fd)).(*unix.SockaddrInet4).Port == r.a.LocalAddr().(*net.TCPAddr).Port)
			r.note(must(unix.Getpeername(fd)).(*unix.SockaddrInet4).Port == r.a.RemoteAddr().(*net.TCPAddr).Port)
		})
		r.goesOn()
	},
	"a poll that waits": func(r *trial) {
		r.with(func(fd int) {
			r.write(r.b, "hello")
			r.note(poll(fd, unix.POLLIN, testenv.Patience()/6))
		})
		r.receive(100, 0)
		r.goesOn()
	},
	"SO_RCVLOWAT": func(r *trial) {
		r.set(unix.SOL_SOCKET, unix.SO_RCVLOWAT, 8)
		r.pending("hello")
		r.with(func(fd int) { r.note(poll(fd, unix.POLLIN, 0)) })
		r.write(r.b, " world")
		r.await(unix.POLLIN)
		r.read(r.a, 11)
		r.set(unix.SOL_SOCKET, unix.SO_RCVLOWAT, 1)
		r.goesOn()
	},
	"MSG_OOB": func(r *trial) {
		r.urgent()
		r.await(unix.POLLPRI)
		r.receive(1, unix.MSG_OOB)
		r.read(r.a, 2)
		r.with(func(fd int) { r.note(unix.IoctlGetInt(fd, unix.SIOCATMARK)) })
		r.read(r.a, 2)
		r.goesOn()
	},
	"MSG_OOB that nobody asks for": func(r *trial) {
		r.urgent()
		r.read(r.a, 4)
		r.goesOn()
	},
	"SO_OOBINLINE": func(r *trial) {
		r.set(unix.SOL_SOCKET, unix.SO_OOBINLINE, 1)
		r.urgent()
		r.read(r.a, 5)
		r.goesOn()
	},
	"TCP_CORK": func(r *trial) {
		r.set(unix.IPPROTO_TCP, unix.TCP_CORK, 1)
		r.write(r.a, "head ")
		r.write(r.a, "body")
		r.set(unix.IPPROTO_TCP, unix.TCP_CORK, 0)
		r.read(r.b, 9)
		r.goesOn()
	},
	"TCP_CORK until Close": func(r *trial) {
		r.set(unix.IPPROTO_TCP, unix.TCP_CORK, 1)
		r.write(r.a, "corked")
		r.note(r.a.Close())
		r.read(r.b, 100)
	},
	"small buffers": func(r *trial) {
		r.set(unix.SOL_SOCKET, unix.SO_SNDBUF, 64<<10)
		r.set(unix.IPPROTO_TCP, unix.TCP_NOTSENT_LOWAT, 1)
		sent := testnet.Go(func() error { return new(testnet.Stream).Send(r.a, 1<<20, 100_000) })
		time.Sleep(50 * time.Millisecond)
		r.note(new(testnet.Stream).Receive(r.b, 1<<20, 10_000), sent.Err())
		r.goesOn()
	},
	"SO_LINGER of zero": func(r *trial) {
		r.with(func(fd int) {
			r.note(unix.SetsockoptLinger(fd, unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1}))
		})
		r.note(r.a.Close())
		r.read(r.b, 1)
	},
	"SO_LINGER of a while": func(r *trial) {
		r.with(func(fd int) {
			r.note(unix.SetsockoptLinger(fd, unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1, Linger: 60}))
		})
		r.write(r.a, "last")
		r.note(r.a.Close())
		r.read(r.b, 100)
	},
	"SO_ERROR": func(r *trial) {
		r.note(abort(r.b))
		r.await(unix.POLLHUP)
		r.with(func(fd int) { r.note(unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_ERROR)) })
		r.read(r.a, 1)
		r.write(r.a, "too late")
	},
	"SHUT_RD": func(r *trial) {
		reader := goRead(r.a)
		time.Sleep(5 * time.Millisecond)
		r.with(func(fd int) { r.note(unix.Shutdown(fd, unix.SHUT_RD)) })
		r.note(reader.Err())
		r.write(r.a, "still")
		r.read(r.b, 5)
	},
	"connect to AF_UNSPEC": func(r *trial) {
		r.with(func(fd int) {
			var none unix.RawSockaddr
			_, _, errno := unix.Syscall(unix.SYS_CONNECT, uintptr(fd), uintptr(unsafe.Pointer(&none)), unsafe.Sizeof(none))
			r.note(errno)
		})
		r.read(r.b, 1)
		r.note(gone(writeUntilError(r.a)))
	},
	"a blocking descriptor": func(r *trial) {
		r.with(func(fd int) { r.note(unix.SetNonblock(fd, false)) })
		r.goesOn()
	},
	"a copy that is closed at once": func(r *trial) {
		r.note(r.duplicate().Close())
		r.goesOn()
	},
	"a copy that outlives Close": func(r *trial) {
		heir := r.duplicate()
		r.write(r.a, "before ")
		r.note(r.a.Close())
		r.write(heir, "after")
		r.read(r.b, 12)
		r.write(r.b, "answer")
		r.read(heir, 6)
		r.note(heir.Close())
		r.read(r.b, 1)
	},
	"a copy that reads": func(r *trial) {
		reader := r.duplicate()
		defer reader.Close()
		for range 3 {
			r.write(r.b, "hello world")
			r.read(reader, 6)
			r.read(r.a, 5)
		}
		r.goesOn()
	},
	"a File beside the connection": func(r *trial) {
		file, err := fileOf(r.a)
		if r.note(err); err != nil {
			return
		}
		r.write(r.a, "one ")
		r.note(file.WriteString("two "))
		r.write(r.a, "three")
		r.read(r.b, 13)
		r.note(file.Close())
		r.goesOn()
	},
	"File inside": func(r *trial) {
		r.with(func(int) {
			file, err := fileOf(r.a)
			r.note(err, file.Close())
		})
		r.goesOn()
	},
	"Read and Write inside": func(r *trial) {
		r.with(func(int) { r.goesOn() })
	},
}
