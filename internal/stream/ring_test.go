package stream

import (
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestRingKeepsWhatASliceWould(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	var r ring
	var want []byte
	for step := range 5000 {
		p := make([]byte, random.IntN(9))
		for i := range p {
			p[i] = byte(random.Uint32())
		}
		r.push(p)
		want = append(want, p...)
		n := random.IntN(len(want) + 1)
		r.drop(n)
		if want = want[n:]; step%50 == 0 {
			r.resize(r.size)
		}
		require.Equal(t, "prefix"+string(want), string(r.after([]byte("prefix"))))
	}
}
