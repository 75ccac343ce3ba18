"""echo.py WAY PORT echoes with recv and send until it has read "switch!!", and then in the given way."""

import ctypes, mmap, os, platform, select, signal, socket, struct, subprocess, sys, tempfile, threading, time

libc = ctypes.CDLL(None, use_errno=True)
unshimmed = ctypes.CDLL("libc.so.6")  # a look-up in this passes the preload by
SYS_READ, SYS_WRITE, SYS_CLOSE = {"x86_64": (0, 1, 3), "aarch64": (63, 64, 57)}[platform.machine()]
SIZE = 50000


def pump(read, write):
    while data := read():
        while data:
            data = data[write(data):]


def blocking(s):
    pump(lambda: s.recv(SIZE), s.send)


def vectors(s):
    def read():
        parts = [bytearray(3), bytearray(0), bytearray(SIZE)]
        n = os.readv(s.fileno(), parts)
        return b"".join(parts)[:n]
    pump(read, lambda d: os.writev(s.fileno(), [d[:5], b"", d[5:]]))


def messages(s):
    pump(lambda: s.recvmsg(SIZE, 64)[0], lambda d: s.sendmsg([d[:1], d[1:]]))


def peek(s):
    def read():
        seen = s.recv(SIZE, socket.MSG_PEEK)
        count = ctypes.c_int()
        assert libc.ioctl(s.fileno(), 0x541B, ctypes.byref(count)) == 0 and count.value >= len(seen)
        assert not seen or s.recv(len(seen), socket.MSG_WAITALL) == seen
        return seen
    pump(read, s.send)


def sendfile(s):
    """The file only grows, as TCP sends its pages without a copy."""
    f = tempfile.TemporaryFile()
    def write(d):
        at = os.fstat(f.fileno()).st_size + 7
        os.pwrite(f.fileno(), d, at)
        return os.sendfile(s.fileno(), f.fileno(), at, len(d))
    pump(lambda: s.recv(SIZE), write)


def event_loop(s, wait):
    s.setblocking(False)
    def retry(call, event):
        while True:
            try:
                return call()
            except BlockingIOError:
                wait(event)
    pump(lambda: retry(lambda: s.recv(SIZE), select.POLLIN), lambda d: retry(lambda: s.send(d), select.POLLOUT))


def with_select(s):
    event_loop(s, lambda event: select.select([s], [], []) if event == select.POLLIN else select.select([], [s], []))


def with_poller(s, p, flags=0):
    p.register(s, select.POLLIN | flags)
    def wait(event):
        p.modify(s, event | flags)
        assert [fd for fd, _ in p.poll()] == [s.fileno()]
    event_loop(s, wait)


def with_poll(s):
    with_poller(s, select.poll())


def epoll_level(s):
    with_poller(s, select.epoll())


def epoll_edge(s):
    p = select.epoll()
    p.register(s, select.EPOLLIN | select.EPOLLOUT | select.EPOLLET)
    event_loop(s, lambda _: p.poll())


def threads(s):
    """Three more threads wait for the same bytes, and must each wake at the end."""
    def watch():
        p = select.poll()
        p.register(s, select.POLLIN | select.POLLRDHUP)
        while not p.poll()[0][1] & select.POLLRDHUP:
            time.sleep(0.001)
    others = [threading.Thread(target=watch) for _ in range(3)]
    for t in others:
        t.start()
    blocking(s)
    for t in others:
        t.join()


def environment(s):
    """The engine has its own, and leaves the program's to the program's children."""
    assert subprocess.check_output(["/usr/bin/printenv", "PATH"], text=True).strip() == os.environ["PATH"]
    blocking(s)


def idle_child(s):
    if os.fork() == 0:
        os._exit(0)
    os.wait()
    subprocess.run("true", check=True)
    blocking(s)


def close_all(s):
    os.closerange(s.fileno() + 1, 100000)
    for fd in range(s.fileno() + 1, 200):
        libc.close(fd)
    taken = [open("/dev/zero") for _ in range(100)]
    blocking(s)
    for f in taken:
        assert os.read(f.fileno(), 1) == b"\0"


def setuid(s):
    os.setgid(65534)
    os.setuid(65534)
    for thread in os.listdir("/proc/self/task"):
        assert "Uid:\t65534" in open(f"/proc/self/task/{thread}/status").read()
    blocking(s)


def signals(s):
    """The engine's threads leave the program its signals, and blocking calls restart as asked."""
    mine = {signal.SIGCHLD, signal.SIGURG, signal.SIGPROF, signal.SIGPIPE}
    signal.pthread_sigmask(signal.SIG_BLOCK, mine)
    for sig in mine:
        os.kill(os.getpid(), sig)
    time.sleep(0.001)
    assert signal.sigpending() == mine
    signal.signal(signal.SIGUSR1, lambda *_: None)
    signal.signal(signal.SIGALRM, lambda *_: None)
    signal.siginterrupt(signal.SIGALRM, False)
    signal.setitimer(signal.ITIMER_REAL, 0.0002, 0.0002)
    buffer = ctypes.create_string_buffer(SIZE)
    def read():
        n = libc.read(s.fileno(), buffer, SIZE)
        assert n >= 0, ctypes.get_errno()
        return buffer.raw[:n]
    pump(read, s.send)
    signal.setitimer(signal.ITIMER_REAL, 0)


def handler_writes(s):
    """Python's C handler writes the signal's number to the socket, whatever it has interrupted."""
    signal.signal(signal.SIGALRM, lambda *_: None)
    s.setblocking(False)
    signal.set_wakeup_fd(s.fileno())
    signal.setitimer(signal.ITIMER_REAL, 0.0002, 0.0002)
    with_poll(s)
    signal.setitimer(signal.ITIMER_REAL, 0)


def main_thread_exits(s):
    """The process ends with its last thread."""
    def serve():
        blocking(s)
        libc.pthread_exit(None)
    threading.Thread(target=serve).start()
    libc.pthread_exit(None)


def dup(s):
    copy = s.dup()
    s.close()
    blocking(copy)


def exec_cat(s):
    os.dup2(s.fileno(), 0)
    os.dup2(s.fileno(), 1)
    os.execvp("cat", ["cat"])


def exec_inherits(s):
    s.set_inheritable(True)
    os.execvp("sh", ["sh", "-c", f"exec cat <&{s.fileno()} >&{s.fileno()}"])


def vfork_cat(s):
    subprocess.run("cat", stdin=s, stdout=s, check=True)


def spawn_cat(s):
    os.posix_spawnp("cat", ["cat"], {}, file_actions=[(os.POSIX_SPAWN_DUP2, s.fileno(), fd) for fd in (0, 1)])
    assert os.wait()[1] == 0


def passed(s):
    a, b = socket.socketpair()
    socket.send_fds(a, [b"x"], [s.fileno()])
    s.close()
    blocking(socket.socket(fileno=socket.recv_fds(b, 1, 1)[1][0]))


def child_serves(s, parent=lambda: None, fork=os.fork):
    if fork() == 0:
        blocking(s)
        os._exit(0)
    parent()
    assert os.wait()[1] == 0


def child_serves_alone(s):
    child_serves(s, s.close)


def bare_child_serves(s):
    child_serves(s, fork=libc._Fork)


def child_outlives(s):
    if os.fork() == 0:
        time.sleep(0.05)
        blocking(s)
        os._exit(0)
    libc.exit(0)


def stdio(s):
    libc.fdopen.restype = ctypes.c_void_p
    f = ctypes.c_void_p(libc.fdopen(s.fileno(), b"r"))
    buffer = ctypes.create_string_buffer(SIZE)
    pump(lambda: (n := libc.fread(buffer, 1, SIZE, f)) and buffer.raw[:n], s.send)


def raw_write(s):
    return lambda d: libc.syscall(SYS_WRITE, s.fileno(), d, ctypes.c_long(len(d)))


def raw_calls(s, library=libc):
    buffer = ctypes.create_string_buffer(SIZE)
    pump(lambda: (n := library.syscall(SYS_READ, s.fileno(), buffer, ctypes.c_long(SIZE))) and buffer.raw[:n], raw_write(s))


def unseen_calls(s):
    raw_calls(s, unshimmed)


def stopped_then_unseen(s):
    os.kill(os.getpid(), signal.SIGSTOP)
    s.sendall(s.recv(10))
    unseen_calls(s)


def stopped_then_raw(s):
    os.kill(os.getpid(), signal.SIGSTOP)
    unseen_calls(s)


def mixed_reads(s):
    buffer = ctypes.create_string_buffer(13)
    while (n := unshimmed.read(s.fileno(), buffer, 13)) > 0:
        s.sendall(buffer.raw[:n] + s.recv(26 - n, socket.MSG_WAITALL))


def mixed_writes(s):
    pump(lambda: s.recv(SIZE), lambda d: s.send(d[:10]) if len(d) % 3 else raw_write(s)(d[:SIZE // 2]))


def raw_close(s):
    """The number then means another socket, which must get its own bytes."""
    blocking(s)
    fd = s.detach()
    libc.syscall(SYS_CLOSE, fd)
    a, b = socket.socketpair()
    assert fd in (a.fileno(), b.fileno())
    assert a.send(b"x") == b.send(b"y") == 1 and b.recv(1) + a.recv(1) == b"xy"


def io_uring(s):
    parameters = ctypes.create_string_buffer(120)
    ring = libc.syscall(425, 1, parameters)
    if ring < 0:
        print("no io_uring", flush=True)
        return blocking(s)
    submit_tail, completions = struct.unpack_from("I", parameters, 44)[0], struct.unpack_from("6I", parameters, 80)
    queues, entry = mmap.mmap(ring, 4096), mmap.mmap(ring, 64, offset=0x10000000)
    def call(opcode, buffer, size):
        entry[:28] = struct.pack("BBHiQQI", opcode, 0, 0, s.fileno(), 0, ctypes.addressof(buffer), size)
        turn = struct.unpack_from("I", queues, submit_tail)[0]
        struct.pack_into("I", queues, submit_tail, turn + 1)
        assert libc.syscall(426, ring, 1, 1, 1, None, None) == 1
        result = struct.unpack_from("i", queues, completions[5] + turn % 2 * 16 + 8)[0]
        struct.pack_into("I", queues, completions[0], turn + 1)
        return result
    buffer = ctypes.create_string_buffer(SIZE)
    pump(lambda: (n := call(27, buffer, SIZE)) and buffer.raw[:n], lambda d: call(26, ctypes.create_string_buffer(d), len(d)))


def splice(s):
    r, w = os.pipe()
    while n := os.splice(s.fileno(), w, SIZE):
        while n:
            n -= os.splice(r, s.fileno(), n)


def one_shot(s):
    with_poller(s, select.epoll(), select.EPOLLONESHOT)


def nested_epoll(s):
    p = select.epoll()
    p.register(s, select.EPOLLIN)
    event_loop(s, lambda event: (p.modify(s, event), select.select([p], [], [])))


def main(way, port):
    s, _ = socket.create_server(("", int(port))).accept()
    s.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if way == "raw_first":
        way = "blocking"
        raw_write(s)(s.recv(8, socket.MSG_WAITALL))
    while (word := s.recv(8, socket.MSG_WAITALL)) != b"switch!!":
        s.sendall(word)
    globals()[way](s)


main(*sys.argv[1:])
