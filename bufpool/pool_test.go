package bufpool

import (
	"bytes"
	"errors"
	"math"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/test/testenv"
	"github.com/sdpnet/sdpnet/internal/verbs"
)

const arenaSize = arenaBlocks * blockSize

// heap hands out plain memory for arenas, up to a limit.
type heap struct {
	limit, used, made atomic.Int64
}

type heapArena struct {
	heap *heap
	mem  []byte
	key  verbs.LKey
}

func (a *heapArena) Bytes() []byte    { return a.mem }
func (a *heapArena) LKey() verbs.LKey { return a.key }
func (a *heapArena) Free()            { a.heap.used.Add(-int64(len(a.mem))) }

func (h *heap) allocate(size int) (memory, error) {
	if h.used.Load()+int64(size) > h.limit.Load() {
		return nil, syscall.ENOMEM
	}
	h.used.Add(int64(size))
	return &heapArena{h, make([]byte, size), verbs.LKey(h.made.Add(1))}, nil
}

func newPool(t *testing.T, memlock int64) (*Pool, *heap) {
	h := new(heap)
	h.limit.Store(memlock)
	p := &Pool{allocate: h.allocate, budget: newBudget(memlock)}
	t.Cleanup(func() {
		p.Close()
		assert.Zero(t, h.used.Load())
	})
	return p, h
}

func get(t *testing.T, p *Pool, purpose Purpose, size, n int) []Buffer {
	t.Helper()
	buffers, err := p.Get(purpose, size, n)
	require.NoError(t, err)
	require.Len(t, buffers, n)
	return buffers
}

// exhaust takes buffers until it is refused.
func exhaust(t *testing.T, p *Pool, purpose Purpose, size int) (total int) {
	for {
		b, err := p.Get(purpose, size, 1)
		if err != nil {
			require.ErrorIs(t, err, syscall.ENOMEM)
			return total
		}
		total += len(b[0].Bytes())
	}
}

func TestSizes(t *testing.T) {
	p, _ := newPool(t, math.MaxInt64)
	for ask, want := range map[int]int{0: MinSize, MinSize: MinSize, MinSize + 1: 4 * MinSize, MaxSize: MaxSize, 1 << 30: MaxSize} {
		b := get(t, p, Essential, ask, 1)[0].Bytes()
		assert.Equal(t, [2]int{want, want}, [2]int{len(b), cap(b)}, ask)
	}
	assert.Nil(t, Buffer{}.Bytes())
}

func TestArenaIsAddedOnlyWhenUsedUp(t *testing.T) {
	p, h := newPool(t, math.MaxInt64)
	for _, b := range get(t, p, Essential, MinSize, arenaSize/MinSize) {
		require.EqualValues(t, 1, b.LKey())
	}
	assert.EqualValues(t, 2, get(t, p, Essential, MinSize, 1)[0].LKey())
	assert.EqualValues(t, 2, h.made.Load())
}

func TestBuffersAreBlankAndApart(t *testing.T) {
	p, _ := newPool(t, math.MaxInt64)
	seed, _ := testenv.Seed(t)
	var wg sync.WaitGroup
	for owner := range byte(4) {
		wg.Go(func() {
			r, mark := rand.New(rand.NewPCG(seed, uint64(owner))), []byte{1 + owner}
			var held []Buffer
			for range 500 {
				buffers, err := p.Get(Essential, MinSize<<(2*r.IntN(classes)), 1+r.IntN(3))
				assert.NoError(t, err)
				for _, b := range buffers {
					assert.Equal(t, len(b.Bytes()), bytes.Count(b.Bytes(), []byte{0}))
					copy(b.Bytes(), bytes.Repeat(mark, len(b.Bytes())))
				}
				held = append(held, buffers...)
				r.Shuffle(len(held), func(i, j int) { held[i], held[j] = held[j], held[i] })
				for keep := r.IntN(60); len(held) > keep; held = held[1:] {
					assert.Equal(t, len(held[0].Bytes()), bytes.Count(held[0].Bytes(), mark))
					p.Put(held[0])
				}
			}
		})
	}
	wg.Wait()
}

func TestBudgets(t *testing.T) {
	const mib = 1 << 20
	for name, c := range map[string]struct {
		memlock       int64
		setting       string
		receive, send int
	}{
		"default":   {math.MaxInt64, "", 26 * mib, 8 * mib},
		"memlock":   {8 * mib, "", 2 * mib, mib},
		"setting":   {math.MaxInt64, "17", 13 * mib, 4 * mib},
		"none":      {math.MaxInt64, "0", 0, 0},
		"malformed": {math.MaxInt64, "-1", 26 * mib, 8 * mib},
	} {
		t.Run(name, func(t *testing.T) {
			t.Setenv("SDPNET_RDMA_BUFFER_MIB", c.setting)
			p, _ := newPool(t, c.memlock)
			for purpose, want := range map[Purpose]int{Receive: c.receive, Send: c.send} {
				large := exhaust(t, p, purpose, MaxSize)
				assert.InDelta(t, want*5/8, large, MaxSize, "the largest leave some for others")
				assert.Equal(t, want/MinSize*MinSize, large+exhaust(t, p, purpose, MinSize))
			}
			get(t, p, Essential, MinSize, 100)
		})
	}
}

func TestMemlockLimitIsUsedToTheLastBlock(t *testing.T) {
	const limit = arenaSize + 7*blockSize
	p, h := newPool(t, limit)
	_, err := p.Get(Essential, MaxSize, limit/MaxSize+1)
	require.ErrorIs(t, err, syscall.ENOMEM)
	assert.Zero(t, p.budget.used[Essential], "a failure keeps nothing")
	assert.Equal(t, limit, exhaust(t, p, Essential, MinSize))
	h.limit.Add(blockSize)
	get(t, p, Essential, MinSize, 1)
}

func TestTryGetRegistersInTheBackground(t *testing.T) {
	p, h := newPool(t, math.MaxInt64)
	proceed := make(chan struct{})
	p.allocate = func(size int) (memory, error) {
		<-proceed
		return h.allocate(size)
	}
	for range 10 {
		_, ok := p.TryGet(Send, MaxSize)
		require.False(t, ok)
	}
	close(proceed)
	testenv.Eventually(t, func() error {
		if _, ok := p.TryGet(Send, MaxSize); !ok {
			return errors.New("no buffer")
		}
		return nil
	})
	assert.Zero(t, testing.AllocsPerRun(100, func() {
		b, _ := p.TryGet(Send, MaxSize)
		p.Put(b)
	}))
}

func TestEmptyArenasAreGivenBack(t *testing.T) {
	p, h := newPool(t, math.MaxInt64)
	for _, b := range get(t, p, Essential, MaxSize, 3*arenaBlocks)[1:] {
		p.Put(b)
	}
	testenv.Eventually(t, func() error {
		if h.used.Load() != arenaSize {
			return errors.New("not just the arena that is in use")
		}
		return nil
	})
}

func TestMisuse(t *testing.T) {
	p, _ := newPool(t, math.MaxInt64)
	b := get(t, p, Essential, MinSize, 2)[0]
	p.Put(b)
	assert.Panics(t, func() { p.shelve(b) })
	p.Close()
	_, err := p.Get(Essential, MaxSize, 1)
	assert.Error(t, err)
}
