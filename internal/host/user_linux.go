package host

import (
	"os"
	"strconv"
	"strings"
	"sync"

	"golang.org/x/sys/unix"
)

// overflowUID is how the kernel shows a user that our namespace does not map.
var overflowUID = sync.OnceValue(func() uint32 {
	b, _ := os.ReadFile("/proc/sys/kernel/overflowuid")
	if n, err := strconv.ParseUint(strings.TrimSpace(string(b)), 10, 32); err == nil {
		return uint32(n)
	}
	return 65534
})

// allUsersMapped reports whether our user namespace maps every user, as the
// first one does.
var allUsersMapped = sync.OnceValues(func() (bool, error) {
	b, err := os.ReadFile("/proc/self/uid_map")
	f := strings.Fields(string(b))
	return len(f) == 3 && f[2] == "4294967295", err
})

// NamesOneUser reports whether uid, as the kernel gave it to us, stands for one
// user. Otherwise it stands for all those that our user namespace does not map.
func NamesOneUser(uid uint32) bool {
	if uid != overflowUID() {
		return true
	}
	all, _ := allUsersMapped()
	return all
}

// IsOwnerOrRoot reports whether uid is root or the user that we run as.
func IsOwnerOrRoot(uid uint32) bool {
	return (uid == 0 || int(uid) == os.Geteuid()) && NamesOneUser(uid)
}

// MayLockAnything reports whether the process has CAP_IPC_LOCK where it counts,
// which is in the first user namespace.
func MayLockAnything() bool {
	if all, err := allUsersMapped(); err == nil && !all {
		return false
	}
	var caps [2]unix.CapUserData
	err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &caps[0])
	return err == nil && caps[0].Effective&(1<<unix.CAP_IPC_LOCK) != 0
}
