//go:build linux

package rxe

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestLostPackets(t *testing.T) {
	one, two := guests(t)
	for _, g := range []*guest{one, two} {
		g.change(t, "tc qdisc add dev eth0 root netem loss 1%", "tc qdisc del dev eth0 root")
	}
	transfer{network: "rdma", up: 2 << 20, down: 1 << 20}.run(t)
	assert.NotContains(t, two.run(t, "tc -s qdisc show dev eth0"), "dropped 0,")
}

// endless starts a transfer from guest two to guest one, and returns once bytes
// have arrived.
func endless(t *testing.T) (receiver, sender *job) {
	one, two := guests(t)
	port := newPort()
	receiver = one.start(t, "sdpcat -v -net rdma -l %d </dev/null | { head -c 200000 >/dev/null; echo flowing; cat >/dev/null; }", port)
	receiver.expect("listening on")
	sender = two.start(t, "exec sdpcat -net rdma %s %d </dev/zero", one.addr, port)
	receiver.expect("flowing")
	return receiver, sender
}

// The sender's requests go unanswered. The receiver has nothing to send, so it
// depends on the default keepalive.
func TestLinkDown(t *testing.T) {
	one, two := guests(t)
	// On Linux 6.1, a disconnect while the link is down stops Soft-RoCE's connection
	// manager for good, and the process that made it cannot exit.
	pair.spoiled = true
	_, port := one.serve(t, "peer echo -keepalive -1s", "")
	unprobed := two.start(t, "exec peer hold -net rdma -keepalive -1s %s:%s", one.addr, port)
	probed := two.start(t, "exec peer hold -net rdma -keepalive 1s %s:%s", one.addr, port)
	unprobed.expect("holding")
	probed.expect("holding")
	receiver, sender := endless(t)

	two.run(t, "ip link set eth0 down")
	// The receiver has half-closed, so a reset reads as EPIPE, as it does on TCP.
	assert.Regexp(t, "connection timed out|broken pipe", sender.expect("write: "))
	assert.Equal(t, 1, receiver.wait())
	assert.Contains(t, receiver.output(), "connection timed out")

	two.run(t, "ip link set eth0 up; until rdma link show rxe0/1 | grep -q 'state ACTIVE'; do sleep 0.1; done")
	// Soft-RoCE on Linux 6.12 fails even the idle queue pairs of a port that goes down.
	for j, want := range map[*job]string{probed: "connection timed out|connection reset", unprobed: "^<nil>$|connection reset"} {
		j.signal("USR1")
		assert.Equal(t, "left unread <nil>", j.expect("read"))
		assert.Regexp(t, want, j.expect("exchange"))
	}
}

// A host that has died takes packets and answers none. A connection without
// keepalive does not notice, and works if the host comes back.
func TestKeepAliveFindsDeadHost(t *testing.T) {
	one, two := guests(t)
	server, port := one.serve(t, "peer echo -keepalive 1s", "")
	two.start(t, "exec peer hold -net rdma %s:%s", one.addr, port).expect("holding")
	_, port = one.serve(t, "peer echo -keepalive -1s", "")
	unprobed := two.start(t, "exec peer hold -net rdma -keepalive -1s %s:%s", one.addr, port)
	unprobed.expect("holding")
	two.change(t, "tc qdisc add dev eth0 root netem loss 100%", "tc qdisc del dev eth0 root")
	assert.Regexp(t, "^11 .*connection timed out$", server.expect("ended"))

	two.run(t, "tc qdisc change dev eth0 root netem loss 0%%")
	unprobed.signal("USR1")
	assert.Equal(t, "<nil>", unprobed.expect("exchange"))
}

func TestKilledSenderIsAReset(t *testing.T) {
	receiver, sender := endless(t)
	sender.signal("KILL")
	assert.Equal(t, 1, receiver.wait())
	assert.Contains(t, receiver.output(), "connection reset by peer")
}

// Deleting a device blocks until every process has let go of it.
func TestDeviceDeleted(t *testing.T) {
	one, two := guests(t)
	far, farPort := one.serve(t, "peer echo -keepalive 1s", "")

	// Guest two gets a connection that nobody touches, another with a shared
	// receive queue, listeners that are bound to the device and not, a process
	// whose connections have closed, and a transfer.
	var holders []*job
	for _, env := range []string{"SDPNET_SRQ=0", "SDPNET_SRQ=1"} {
		j := two.start(t, "%s exec peer hold -net rdma %s:%s", env, one.addr, farPort)
		j.expect("holding")
		holders = append(holders, j)
	}
	var ports []string
	for _, host := range []string{two.addr, ""} {
		_, port := two.serve(t, "peer echo", host)
		one.run(t, "peer dial -net rdma %s:%s", two.addr, port)
		ports = append(ports, port)
	}
	receiver, sender := endless(t)

	two.change(t, "rdma link delete rxe0", addDevice)

	assert.Equal(t, 1, sender.wait())
	assert.Equal(t, 1, receiver.wait(), "a stream that was cut off does not end cleanly")
	for _, j := range holders {
		j.signal("USR1")
		assert.Equal(t, "0", j.expect("pinned"))
		assert.Equal(t, "left unread <nil>", j.expect("read"))
		assert.Contains(t, j.expect("exchange"), "the RDMA device was removed")
		assert.False(t, strings.HasSuffix(far.expect("ended"), "<nil>"))
	}
	for _, port := range ports {
		assert.Contains(t, one.run(t, "peer dial %s:%s", two.addr, port), "connected tcp")
	}

	two.run(t, addDevice)
	for _, j := range holders {
		j.signal("USR1")
		assert.Equal(t, "rdma <nil>", j.expect("again"))
	}
	for _, port := range ports {
		one.run(t, "until peer dial -net rdma %s:%s; do sleep 0.2; done", two.addr, port)
	}
}
