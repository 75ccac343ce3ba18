package sdpgo

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/status"
)

func TestWaysToConnect(t *testing.T) {
	for _, way := range []string{"Dial", "DialTCP", "Listen", "ListenTCP", "FileListener"} {
		tr := trial{program: []string{probe(t)}, way: way, means: "Copy"}
		t.Run(way, func(t *testing.T) { tr.requireFast(t) })
		t.Run(way+" with a plain peer", func(t *testing.T) {
			tr := tr
			tr.plainPeer = true
			tr.requirePlain(t)
		})
		t.Run(way+" turned off", func(t *testing.T) {
			tr := tr
			tr.env = []string{"SDPNET_TRANSPORTS=tcp"}
			tr.requirePlain(t)
		})
	}
}

func TestMeansThatStayFast(t *testing.T) {
	for _, means := range []string{
		"Buffers", "File.ReadFrom,File.WriteTo", "WriteTo,ReadFrom", "SpliceUnix", "SpliceTCP", "RawConn.Read", "Options", "Forget",
	} {
		t.Run(means, func(t *testing.T) { trial{program: []string{probe(t)}, way: "Dial", means: means}.requireFast(t) })
	}
}

func TestMeansThatMoveDown(t *testing.T) {
	for _, means := range []string{"RawConn.Write", "File"} {
		t.Run(means, func(t *testing.T) {
			p := trial{program: []string{probe(t)}, way: "Dial", means: means}.connect(t)
			p.awaitSHM(t)
			p.echoPayload(t)
		})
	}
}

func TestProgramIsListed(t *testing.T) {
	p := trial{program: []string{probe(t)}, way: "Listen", means: "Copy"}.connect(t)
	p.awaitSHM(t)
	listed, err := status.List(t.Context())
	require.NoError(t, err)
	i := slices.IndexFunc(listed, func(l status.Process) bool { return l.PID == p.probe.Process.Pid })
	require.GreaterOrEqual(t, i, 0)
	require.Len(t, listed[i].Listeners, 1)
	assert.Equal(t, p.RemoteAddr().String(), listed[i].Listeners[0].Addr)
	require.Len(t, listed[i].Conns, 1)
	assert.Equal(t, "shm", listed[i].Conns[0].Transport.String())
	assert.Equal(t, p.LocalAddr().String(), listed[i].Conns[0].Remote)
}

func TestBadSettingIsAnError(t *testing.T) {
	out, err := command(".", []string{"SDPNET_TRANSPORTS=udp"}, probe(t), "Listen", "Copy").CombinedOutput()
	require.Error(t, err)
	assert.Contains(t, string(out), `SDPNET_TRANSPORTS has "udp"`)
}
