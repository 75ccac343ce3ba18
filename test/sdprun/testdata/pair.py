"""pair.py CASE checks a result of TCP's, on connections that have both their ends here."""

import ctypes, os, resource, select, signal, socket, struct, subprocess, sys, threading, time

libc = ctypes.CDLL(None)
unshimmed = ctypes.CDLL("libc.so.6")  # a look-up in this passes the preload by
listener = socket.create_server(("127.0.0.1", 0))
shimmed = "libsdprun" in os.environ.get("LD_PRELOAD", "")


def connect(a=None):
    a = a or socket.socket()
    a.connect(listener.getsockname())
    b = listener.accept()[0]
    for s in a, b:
        s.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return a, b


def on_tcp(*sockets):
    """Counts the bytes that the kernel has received."""
    return sum(struct.unpack_from("Q", s.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 136), 128)[0] for s in sockets)


def trips(a, b, count, wait=lambda: None):
    """A write stays on the link only if its reader is there to take it."""
    def echo():
        for _ in range(count):
            wait()
            b.send(b.recv(1))
    reader = threading.Thread(target=echo)
    reader.start()
    for _ in range(count):
        a.send(b"x")
        assert a.recv(1) == b"x"
    reader.join()


def move(a, b, wait=lambda: None):
    while shimmed:
        before = on_tcp(a, b)
        trips(a, b, 10, wait)
        if on_tcp(a, b) == before:
            break
    return a, b


def reset_soon(s):
    s.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    threading.Timer(0.5, s.close).start()


def is_reset(call):
    try:
        call()
    except ConnectionResetError:
        return True


def close_under_read():
    """The read takes nothing from the next file that has its number."""
    a, b = move(*connect())
    fd, (c, d) = b.fileno(), socket.socketpair()
    reader = threading.Thread(target=libc.read, args=(fd, ctypes.create_string_buffer(1), 1))
    reader.start()
    reads_and_polls = {"x86_64": ("0", "271"), "aarch64": ("63", "73")}[os.uname().machine]
    while open(f"/proc/self/task/{reader.native_id}/syscall").read().split()[0] not in reads_and_polls:
        time.sleep(0.01)
    os.dup2(d.fileno(), fd)
    c.send(b"x")
    a.close()
    reader.join()
    assert b.recv(1, socket.MSG_DONTWAIT) == b"x"


def reset_under_write():
    a, b = move(*connect())
    reset_soon(b)
    assert is_reset(lambda: a.sendall(bytes(64 << 20)))


def reset_under_read():
    a, b = move(*connect())
    b.send(b"x")
    reset_soon(b)
    assert is_reset(lambda: a.recv(2, socket.MSG_WAITALL) + a.recv(1))


def reset_shows_in_poll():
    a, b = move(*connect())
    b.send(b"x")
    a.close()
    p = select.poll()
    p.register(b, 0)
    assert p.poll()[0][1] & select.POLLERR and b.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) != 0


def small_buffers():
    """What the link has taken goes back, though the kernel would not have taken as much."""
    a, b = move(*connect())
    a.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    b.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    data = os.urandom(200000)
    data = data[:a.send(data, socket.MSG_DONTWAIT)]
    copy = b.dup()
    assert a.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF) == 8192
    a.close()
    assert copy.recv(len(data) + 1, socket.MSG_WAITALL) == data


def finer_epoll():
    a, b = move(*connect())
    p = select.epoll()
    p.register(b, select.EPOLLIN)
    move(a, b, lambda: libc.epoll_pwait2(p.fileno(), ctypes.create_string_buffer(16), 1, None, None) == 1 or os.abort())


def unseen_at_both_ends():
    """A write that passes the shim by does not overtake the link's, for a read that does so too."""
    a, b = move(*connect())
    a.send(b"1")
    unshimmed.write(a.fileno(), b"2", 1)
    got = ctypes.create_string_buffer(2)
    assert unshimmed.recv(b.fileno(), got, 2, socket.MSG_WAITALL) == 2 and got.raw == b"12"


def reader_is_never_there():
    """One thread has both ends. It goes on until it is killed."""
    a, b = connect()
    while True:
        a.send(b"x")
        b.send(b.recv(1))
        assert a.recv(1) == b"x"


def moved_peer():
    peer = subprocess.Popen([sys.executable, __file__, "echo_and_die", str(listener.getsockname()[1])])
    a = listener.accept()[0]
    while True:
        before = on_tcp(a)
        for _ in range(10):
            a.send(b"x")
            a.recv(1)
        if not shimmed or on_tcp(a) == before:
            return peer, a


def peer_dies():
    """It has not closed, and its last bytes are on the socket all the same."""
    peer, a = moved_peer()
    a.send(b"!")
    peer.wait()
    assert a.dup().recv(5, socket.MSG_WAITALL) == b"last"


def copied_while_peer_is_stopped():
    peer, a = moved_peer()
    peer.send_signal(signal.SIGSTOP)
    os.waitpid(peer.pid, os.WUNTRACED)
    copy = a.dup()
    copy.send(b"x!")
    peer.send_signal(signal.SIGCONT)
    assert copy.recv(6, socket.MSG_WAITALL) == b"xlast"


def echo_and_die():
    s = socket.create_connection(("127.0.0.1", int(sys.argv[2])))
    while s.recv(1) == b"x":
        s.send(b"x")
    s.send(b"last")
    os.kill(os.getpid(), signal.SIGKILL)


def pending_signal():
    """Only ppoll's mask lets it in, and that need not sleep."""
    a, b = move(*connect())
    signal.signal(signal.SIGUSR1, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    signal.raise_signal(signal.SIGUSR1)
    entry = ctypes.create_string_buffer(struct.pack("ihh", b.fileno(), select.POLLIN, 0))
    assert libc.ppoll(entry, 1, bytes(16), bytes(128)) == -1 and not signal.sigpending()


def many_threads():
    """Two thirds of the descriptors are there for connections that have a thread each."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (320, 320))
    def echo(s):
        while s.recv(1):
            s.send(b"x")
    pairs = [move(*connect())]
    for _ in range(110):
        a, b = connect()
        pairs.append(a)
        threading.Thread(target=echo, args=(b,), daemon=True).start()
        for _ in range(40):
            a.send(b"x")
            assert a.recv(1) == b"x"


def pool():
    """Of connections to programs under sdprun, only a lone one loads the engine."""
    pairs = [connect() for _ in range(2)]
    trips(*pairs[1], 3000)
    assert "libsdprun-engine" not in open("/proc/self/maps").read()
    for s in sum(pairs, ()):
        s.close()
    a, b = connect()
    while "libsdprun-engine" not in open("/proc/self/maps").read():
        trips(a, b, 500)


def vfork_before_move():
    """The child closes its copy of the set, and the parent's must still report the link."""
    p = select.epoll()
    a, b = connect()
    p.register(b, select.EPOLLIN)
    subprocess.run("true", check=True)
    move(a, b, p.poll)


def copied_before_connect():
    a = socket.socket()
    copy = a.dup()
    a, b = connect(a)
    move(*connect())
    before = on_tcp(copy)
    trips(a, b, 2000)
    assert on_tcp(copy) == before + 2000


globals()[sys.argv[1]]()
