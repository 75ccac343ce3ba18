package host

import (
	"io"
	"sync"
	"time"
)

// spareFor is how long Spares keeps what it is given.
const spareFor = time.Second

// Spares keeps descriptors that are costly to make for the next use, and closes
// them soon after the first came. So an idle process holds none. The zero value is
// ready.
type Spares[K comparable, V io.Closer] struct {
	mu    sync.Mutex
	items map[K][]V
}

// Take returns a spare of that kind, if there is one.
func (s *Spares[K, V]) Take(kind K) (v V, ok bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	items := s.items[kind]
	if len(items) == 0 {
		return v, false
	}
	s.items[kind] = items[:len(items)-1]
	return items[len(items)-1], true
}

// Give adds a spare.
func (s *Spares[K, V]) Give(kind K, v V) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.items == nil {
		s.items = map[K][]V{}
		time.AfterFunc(spareFor, s.closeAll)
	}
	s.items[kind] = append(s.items[kind], v)
}

func (s *Spares[K, V]) closeAll() {
	s.mu.Lock()
	all := s.items
	s.items = nil
	s.mu.Unlock()
	for _, items := range all {
		for _, v := range items {
			v.Close()
		}
	}
}
