package move

import (
	"hash/maphash"
	"unsafe"
)

var seed = maphash.MakeSeed()

// key tells worlds apart. It hashes their memory, which is far quicker than their fields,
// but for the machines: those have padding.
func (w *world) key() uint64 {
	key := maphash.Comparable(seed, [2]Machine{w.ends[0].m, w.ends[1].m}) ^ maphash.String(seed, w.wrong)
	for i := range w.ends {
		key = key*31 + hashMemory(&w.ends[i].surroundings)
	}
	return key*31 + hashMemory(&w.shared)
}

func hashMemory[T any](v *T) uint64 {
	return maphash.Bytes(seed, unsafe.Slice((*byte)(unsafe.Pointer(v)), unsafe.Sizeof(*v)))
}
