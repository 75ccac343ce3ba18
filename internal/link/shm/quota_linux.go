package shm

import "sync"

// The most segments that dialers can make this process map. A trunk has at
// least one, from the start of its handshake.
var (
	segmentsPerUser = 4096
	segmentsInAll   = 16384
)

var quota segmentQuota

type segmentQuota struct {
	mu     sync.Mutex
	byUser map[uint32]int
	total  int
}

func (q *segmentQuota) take(user uint32) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.total >= segmentsInAll || q.byUser[user] >= segmentsPerUser {
		return false
	}
	if q.byUser == nil {
		q.byUser = make(map[uint32]int)
	}
	q.total++
	q.byUser[user]++
	return true
}

func (q *segmentQuota) give(user uint32, n int) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.total -= n
	if q.byUser[user] -= n; q.byUser[user] == 0 {
		delete(q.byUser, user)
	}
}
