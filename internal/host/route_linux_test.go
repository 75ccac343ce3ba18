package host

import (
	"net"
	"net/netip"
	"os"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

var loopback = netip.MustParseAddr("127.0.0.1")

func TestOnlyOurAddressesAreLocal(t *testing.T) {
	for _, a := range []string{"127.0.0.1", "::ffff:127.0.0.1"} {
		r, err := Here.RouteTo(netip.MustParseAddr(a))
		require.NoError(t, err)
		require.Equal(t, Route{Local: true, OnLink: true, Source: loopback}, r)
	}
	r, _ := Here.RouteTo(netip.MustParseAddr("203.0.113.9")) // there may be no route
	require.False(t, r.Local)
}

func TestFindListenerNamesTheSocket(t *testing.T) {
	l, err := net.ListenTCP("tcp4", &net.TCPAddr{IP: loopback.AsSlice()})
	require.NoError(t, err)
	defer l.Close()
	raw, err := l.SyscallConn()
	require.NoError(t, err)
	var st unix.Stat_t
	require.NoError(t, raw.Control(func(fd uintptr) { err = unix.Fstat(int(fd), &st) }))
	require.NoError(t, err)

	port := uint16(l.Addr().(*net.TCPAddr).Port)
	found, err := Here.FindListener(loopback, netip.AddrPortFrom(loopback, port))
	require.NoError(t, err)
	require.Equal(t, [2]uint32{uint32(st.Ino), uint32(os.Geteuid())}, [2]uint32{found.Inode, found.UID})

	_, err = Here.FindListener(loopback, netip.AddrPortFrom(netip.MustParseAddr("127.9.9.9"), port))
	require.ErrorIs(t, err, unix.ENOENT)
}

func TestAttrsStopAtTheFirstThatIsCutShort(t *testing.T) {
	b := appendAttr(appendAttr(nil, 1, []byte("abcd")), 2, []byte("efgh"))
	for n := range len(b) + 1 {
		values := ""
		for _, value := range attrs(b[:n]) {
			values += string(value)
		}
		require.Equal(t, "abcdefgh"[:n/8*4], values)
	}
	for range attrs(make([]byte, 8)) {
		t.Fatal("an attribute of length 0 was yielded")
	}
}
