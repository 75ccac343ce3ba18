package sdpgo

import (
	"fmt"
	"strconv"
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/status"
	"github.com/sdpnet/sdpnet/internal/test/testenv"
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
			tr.env = []string{"SDPNET_TRANSPORTS=Off"}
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

func TestRawReadNeedsNoSystemCall(t *testing.T) {
	p := trial{program: []string{probe(t)}, way: "Dial", means: "RawConn.Read, counted"}.connect(t)
	p.awaitSHM(t)
	p.echoInTurns(t)
	var calls int
	_, err := fmt.Sscanf(p.stderr.String(), "calls of read: %d", &calls)
	require.NoError(t, err)
	t.Log(calls, "calls of read")
	assert.Less(t, calls, payloadSize/100/2, "the probe reads 100 bytes at a time")
}

func TestRawReadThatChangesItsWays(t *testing.T) {
	tr := trial{program: []string{probe(t)}, way: "Dial", means: "RawConn.Read, mixed"}
	tr.requireFast(t)
	p := tr.connect(t)
	p.awaitSHM(t)
	p.echoInTurns(t)
}

func TestReadBuffersStayOnTheStack(t *testing.T) {
	dir := folderOf(t, fstest.MapFS{
		"go.mod": text("module example.test/stack\n\ngo 1.22\n"),
		"a_test.go": text(`package stack
			import (_ "net"; "os"; "testing")
			func Test(t *testing.T) {
				f, _ := os.Open("/dev/zero")
				if n := testing.AllocsPerRun(100, func() { var b [64]byte; f.Read(b[:]) }); n > 0 { t.Fatal(n) }
			}`),
	})
	run(t, dir, nil, sdpgo(t), "test", "-vet=off")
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

// listing returns what sdpcat ls would say of the probe.
func (p *peer) listing(t *testing.T) (found status.Process) {
	testenv.Eventually(t, func() error {
		listed, err := status.Ask(t.Context(), status.Query{Process: strconv.Itoa(p.probe.Process.Pid)})
		if err != nil || len(listed) != 1 {
			return fmt.Errorf("listed %v: %w", listed, err)
		}
		found = listed[0]
		return nil
	})
	return found
}

func TestProgramIsListed(t *testing.T) {
	p := trial{program: []string{probe(t)}, way: "Listen", means: "Copy"}.connect(t)
	p.awaitSHM(t)
	listed := p.listing(t)
	require.Len(t, listed.Listeners, 1)
	assert.Equal(t, p.RemoteAddr().String(), listed.Listeners[0].Addr)
	require.Len(t, listed.Conns, 1)
	assert.Equal(t, "shm", listed.Conns[0].Transport.String())
	assert.Equal(t, p.LocalAddr().String(), listed.Conns[0].Remote)
	assert.Equal(t, 1, listed.Stats.SHMConns)
}

func TestBadSettingIsAnError(t *testing.T) {
	out, err := command(".", []string{"SDPNET_TRANSPORTS=udp"}, probe(t), "Listen", "Copy").CombinedOutput()
	require.Error(t, err)
	assert.Contains(t, string(out), `SDPNET_TRANSPORTS has "udp"`)
}
