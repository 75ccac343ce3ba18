package sdpgo

import (
	"bytes"
	"crypto/rand"
	"encoding/json"
	"io"
	"os/exec"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet"
	"github.com/sdpnet/sdpnet/internal/status"
	"github.com/sdpnet/sdpnet/internal/test/testenv"
	"github.com/sdpnet/sdpnet/internal/test/testnet"
)

// importerReport is what testdata/importer says at its end.
type importerReport struct {
	Transport, PlainDialer sdpnet.Transport
	Hooked, Own, Plain     sdpnet.Info
	Stats                  sdpnet.Stats

	listed, told []status.Process // what it answered while it ran
}

// relayThrough sends a payload each way through an importer, once the connection to
// its hooked listener is on shared memory.
func relayThrough(t *testing.T, program, way string) (report importerReport) {
	cmd := exec.CommandContext(t.Context(), program, way)
	cmd.Stderr = t.Output()
	input, err := cmd.StdinPipe()
	require.NoError(t, err)
	output, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	t.Cleanup(func() { _ = cmd.Wait() })
	said := json.NewDecoder(output)
	var addresses [2]string
	require.NoError(t, said.Decode(&addresses))

	var ends [2]sdpnet.Conn
	for i, address := range addresses {
		c, err := sdpnet.Dial("tcp", address)
		require.NoError(t, err)
		defer c.Close()
		require.NoError(t, c.SetDeadline(time.Now().Add(2*testenv.Patience())))
		ends[i] = c.(sdpnet.Conn)
	}
	echoed := make(chan error, 1)
	go func() {
		_, err := io.Copy(ends[1], ends[1])
		ends[1].Close()
		echoed <- err
	}()
	p := &peer{Conn: ends[0]}
	p.awaitSHM(t)
	fast := func() uint64 {
		shm := sdpnet.InfoOf(p.Conn).Paths.SHM
		return min(shm.Sent, shm.Received)
	}
	for fast() <= 2*leastFast { // until the deadline, if they stay on TCP
		require.NoError(t, testnet.RoundTrip(p, 1, 1000))
	}
	payload := make([]byte, payloadSize)
	rand.Read(payload)
	assert.True(t, bytes.Equal(payload, p.roundTrip(t, payload)))
	require.NoError(t, <-echoed)

	query := status.Query{Process: strconv.Itoa(cmd.Process.Pid)}
	report.listed, err = status.Ask(t.Context(), query)
	require.NoError(t, err)
	query.Order = &status.Order{}
	report.told, err = status.Ask(t.Context(), query)
	require.NoError(t, err)

	input.Close()
	require.NoError(t, said.Decode(&report))
	return report
}

var importer = buildOnce("./testdata/importer", sdpgo)

func TestProgramThatImportsTheLibrary(t *testing.T) {
	for _, way := range []string{"Listen", "Upgrade"} {
		t.Run(way, func(t *testing.T) {
			r := relayThrough(t, importer(t), way)
			assert.Equal(t, sdpnet.SHM, r.Transport)
			assert.Greater(t, r.Hooked.Paths.SHM.Received, uint64(leastFast))
			assert.NotEmpty(t, r.Hooked.Moves)
			assert.Equal(t, sdpnet.SHM, r.Own.Transport)
			assert.NotZero(t, r.Own.Paths.SHM.Received)

			assert.Equal(t, []int{2, 2}, []int{r.Stats.Listeners, r.Stats.Conns}, "ReadStats covers both copies")
			assert.Equal(t, r.Hooked.Paths.SHM.Received+r.Own.Paths.SHM.Received, r.Stats.Paths.SHM.Received)
			require.Len(t, r.listed, 1, "the process is listed once")
			assert.Len(t, r.listed[0].Listeners, 2)
			assert.Len(t, r.listed[0].Conns, 2)
			assert.Equal(t, 2, r.listed[0].Stats.Conns)
			require.Len(t, r.told, 1)
			assert.Equal(t, &status.Outcome{Streams: 2}, r.told[0].Outcome)

			assert.Equal(t, sdpnet.TCP, r.PlainDialer, "the library's options hold")
			assert.Equal(t, sdpnet.TCP, r.Plain.Transport)
			require.NotEmpty(t, r.Plain.PassedOver)
			assert.Equal(t, "the peer dialed without it", r.Plain.PassedOver[0].Cause)
		})
	}
}
