//go:build linux && cgo

package verbs

import (
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const realHeaders = "#include <infiniband/verbs.h>\n#include <rdma/rdma_cma.h>\n"

func compile(source string) (string, error) {
	cmd := exec.Command("cc", "-fsyntax-only", "-I.", "-x", "c", "-")
	cmd.Stdin = strings.NewReader(source)
	out, err := cmd.CombinedOutput()
	return string(out), err
}

func missing(t *testing.T, format string, args ...any) {
	t.Helper()
	if os.Getenv("SDPNET_TEST_REQUIRE_RDMA") == "1" || os.Getenv("CI") == "true" {
		t.Fatalf(format, args...)
	}
	t.Skipf(format, args...)
}

type assertions struct{ strings.Builder }

func (a *assertions) add(format string, args ...any) {
	condition := fmt.Sprintf(format, args...)
	fmt.Fprintf(a, "_Static_assert(%s, %q);\n", condition, condition)
}

var (
	structPattern = regexp.MustCompile(`(?ms)^struct abi_(\w+) \{\n(.*?)^\};`)
	// Members of the outer struct only; those with a leading underscore are padding.
	fieldPattern = regexp.MustCompile(`(?m)^\t(?:\S[^(\n]*\(\*([a-z]\w*)\)\(.*|\S[^(\n]*[ *]([a-z]\w*)(?:\[\d+\])?);`)
)

// declarations compares abi.h with the headers.
func (a *assertions) declarations(t *testing.T, header string) {
	// We allocate these, so the library may use all of what it believes them to be.
	allocated := " ibv_device ibv_device_attr ibv_port_attr ibv_wc ibv_sge ibv_send_wr ibv_recv_wr ibv_context_ops " +
		"ibv_srq_attr ibv_srq_init_attr ibv_qp_cap ibv_qp_init_attr ibv_qp_attr ibv_async_event rdma_addr rdma_conn_param ibv_path_data "
	fields := 0
	for _, s := range structPattern.FindAllStringSubmatch(header, -1) {
		name := s[1]
		switch {
		case name == "ibv_port_attr":
			a.add("sizeof(struct abi_%[1]s) >= sizeof(struct %[1]s)", name)
		case strings.Contains(allocated, " "+name+" "):
			a.add("sizeof(struct abi_%[1]s) == sizeof(struct %[1]s)", name)
		}
		for _, f := range fieldPattern.FindAllStringSubmatch(s[2], -1) {
			a.field(name, f[1]+f[2], name != "rdma_cm_event" || f[2] != "param")
			fields++
		}
	}
	require.Greater(t, fields, 130, "the patterns no longer match abi.h")
	for _, f := range []string{"wr.rdma.remote_addr", "wr.rdma.rkey", "bind_mw.mw", "bind_mw.rkey", "bind_mw.bind_info"} {
		a.field("ibv_send_wr", f, true)
	}
	a.field("rdma_cm_event", "param.conn", true)
	for _, name := range regexp.MustCompile(`ABI_(\w+) =`).FindAllStringSubmatch(header, -1) {
		a.add("(int)ABI_%[1]s == (int)%[1]s", name[1])
	}
}

func (a *assertions) field(name, field string, sameSize bool) {
	a.add("offsetof(struct abi_%[1]s, %[2]s) == offsetof(struct %[1]s, %[2]s)", name, field)
	if sameSize {
		a.add("sizeof(((struct abi_%[1]s *)0)->%[2]s) == sizeof(((struct %[1]s *)0)->%[2]s)", name, field)
	}
}

// goSide compares types.go with the headers and the shim.
func (a *assertions) goSide() {
	var (
		wc   WC
		send SendWR
		recv RecvWR
	)
	for field, offset := range map[string]uintptr{
		"ibv_wc, wr_id": unsafe.Offsetof(wc.ID), "ibv_wc, status": unsafe.Offsetof(wc.Status),
		"ibv_wc, vendor_err": unsafe.Offsetof(wc.VendorErr), "ibv_wc, byte_len": unsafe.Offsetof(wc.Len),
		"ibv_wc, invalidated_rkey": unsafe.Offsetof(wc.rkey), "ibv_wc, qp_num": unsafe.Offsetof(wc.QPNum),
		"ibv_wc, wc_flags": unsafe.Offsetof(wc.flags), "ibv_wc, opcode": unsafe.Offsetof(wc.opcode),
		"sdpnet_send, id": unsafe.Offsetof(send.ID), "sdpnet_send, addr": unsafe.Offsetof(send.Addr),
		"sdpnet_send, remote_addr": unsafe.Offsetof(send.RemoteAddr), "sdpnet_send, mw": unsafe.Offsetof(send.MW),
		"sdpnet_send, mr": unsafe.Offsetof(send.MR), "sdpnet_send, len": unsafe.Offsetof(send.Len),
		"sdpnet_send, lkey": unsafe.Offsetof(send.LKey), "sdpnet_send, rkey": unsafe.Offsetof(send.RKey),
		"sdpnet_send, access": unsafe.Offsetof(send.Access), "sdpnet_send, op": unsafe.Offsetof(send.Op),
		"sdpnet_send, flags": unsafe.Offsetof(send.Flags),
		"sdpnet_recv, id":    unsafe.Offsetof(recv.ID), "sdpnet_recv, addr": unsafe.Offsetof(recv.Addr),
		"sdpnet_recv, len": unsafe.Offsetof(recv.Len), "sdpnet_recv, lkey": unsafe.Offsetof(recv.LKey),
	} {
		a.add("offsetof(struct %s) == %d", field, offset)
	}
	for name, value := range map[string]any{
		"IBV_ACCESS_LOCAL_WRITE": LocalWrite, "IBV_ACCESS_REMOTE_WRITE": RemoteWrite,
		"IBV_ACCESS_REMOTE_READ": RemoteRead, "IBV_ACCESS_MW_BIND": WindowBind,
		"IBV_WR_RDMA_WRITE": OpWrite, "IBV_WR_SEND": OpSend, "IBV_WR_RDMA_READ": OpRead,
		"IBV_WR_LOCAL_INV": OpLocalInvalidate, "IBV_WR_BIND_MW": OpBindWindow, "IBV_WR_SEND_WITH_INV": OpSendInvalidate,
		"IBV_SEND_FENCE": Fence, "IBV_SEND_SIGNALED": Signaled, "IBV_SEND_INLINE": Inline,
		"IBV_WC_RECV": wcRecv, "IBV_WC_WITH_INV": wcWithInvalidate, "IBV_WC_SUCCESS": Success, "IBV_WC_LOC_LEN_ERR": LocalLengthError,
		"IBV_WC_WR_FLUSH_ERR": Flushed, "IBV_WC_REM_ACCESS_ERR": RemoteAccessError,
		"IBV_WC_RETRY_EXC_ERR": RetryExceeded, "IBV_WC_RESP_TIMEOUT_ERR": ResponseTimeout,
		"IBV_WC_GENERAL_ERR": len(statusText) - 1, "IBV_PORT_ACTIVE": PortActive,
		"IBV_EVENT_CQ_ERR": CQError, "IBV_EVENT_QP_FATAL": QPFatal, "IBV_EVENT_QP_REQ_ERR": QPRequestError,
		"IBV_EVENT_QP_ACCESS_ERR": QPAccessError, "IBV_EVENT_COMM_EST": CommEstablish,
		"IBV_EVENT_DEVICE_FATAL": DeviceFatal, "IBV_EVENT_SRQ_ERR": SRQError,
		"IBV_EVENT_PORT_ACTIVE": PortUp, "IBV_EVENT_PORT_ERR": PortDown,
		"IBV_EVENT_SRQ_LIMIT_REACHED": SRQLowWater, "IBV_EVENT_QP_LAST_WQE_REACHED": QPLastReceive,
		"RDMA_PS_TCP": SpaceTCP, "RDMA_PS_UDP": SpaceUDP,
		"RDMA_CM_EVENT_ADDR_RESOLVED": AddrResolved, "RDMA_CM_EVENT_ADDR_ERROR": AddrError,
		"RDMA_CM_EVENT_ROUTE_RESOLVED": RouteResolved, "RDMA_CM_EVENT_ROUTE_ERROR": RouteError,
		"RDMA_CM_EVENT_CONNECT_REQUEST": ConnectRequest, "RDMA_CM_EVENT_CONNECT_ERROR": ConnectError,
		"RDMA_CM_EVENT_UNREACHABLE": Unreachable, "RDMA_CM_EVENT_REJECTED": Rejected,
		"RDMA_CM_EVENT_ESTABLISHED": Established, "RDMA_CM_EVENT_DISCONNECTED": Disconnected,
		"RDMA_CM_EVENT_DEVICE_REMOVAL": DeviceRemoval,
	} {
		a.add("%s == %d", name, value)
	}
}

func TestLayoutMatchesHeaders(t *testing.T) {
	if out, err := compile(realHeaders); err != nil {
		missing(t, "needs a C compiler, libibverbs-dev and librdmacm-dev: %v: %s", err, out)
	}
	header, err := os.ReadFile("abi.h")
	require.NoError(t, err)
	var a assertions
	a.declarations(t, string(header))
	a.goSide()
	out, err := compile(realHeaders + "#include \"shim.h\"\n" + a.String())
	require.NoError(t, err, out)

	// The same checks must notice a field that has moved.
	moved := strings.Replace(string(header), "void *_d[7];", "void *_d[6];", 1)
	out, err = compile(realHeaders + moved + "#include \"shim.h\"\n" + a.String())
	require.Error(t, err)
	assert.Contains(t, out, "post_send")
}

func TestLoadFindsEverySymbol(t *testing.T) {
	err := Load()
	if err != nil && strings.Contains(err.Error(), "No such file") {
		missing(t, "needs libibverbs1 and librdmacm1: %v", err)
	}
	require.NoError(t, err)
}

func TestSockaddrRoundTrip(t *testing.T) {
	for _, text := range []string{"192.0.2.1:8080", "0.0.0.0:1", "[fd00::1]:65535", "[fe80::1%7]:9", "[::]:0"} {
		addr := netip.MustParseAddrPort(text)
		b := make([]byte, 128)
		encodeAddr(b, addr)
		assert.Equal(t, addr, decodeAddr(b))
	}
	assert.False(t, decodeAddr(make([]byte, 128)).IsValid())
}
