package host

import (
	"errors"
	"os"
	"strconv"
	"strings"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

// A fixedFile is a file whose text does not change, so that it is read only once.
type fixedFile struct {
	path string
	text atomic.Pointer[string]
}

// read returns nothing for a file that we may not have. It fails only for a shortage,
// which may pass.
func (f *fixedFile) read() (string, error) {
	if text := f.text.Load(); text != nil {
		return *text, nil
	}
	b, err := os.ReadFile(f.path)
	if errors.Is(err, unix.EMFILE) || errors.Is(err, unix.ENFILE) || errors.Is(err, unix.ENOMEM) {
		return "", err
	}
	f.text.Store(new(string(b)))
	return string(b), nil
}

var (
	overflowFile = fixedFile{path: "/proc/sys/kernel/overflowuid"}
	userMapFile  = fixedFile{path: "/proc/self/uid_map"}
)

// overflowUID is how the kernel shows a user that our namespace does not map.
func overflowUID() uint32 {
	text, _ := overflowFile.read()
	if n, err := strconv.ParseUint(strings.TrimSpace(text), 10, 32); err == nil {
		return uint32(n)
	}
	return 65534
}

// mapsAllUsers reports whether that is the map of the first user namespace.
func mapsAllUsers(userMap string) bool {
	f := strings.Fields(userMap)
	return len(f) == 3 && f[2] == "4294967295"
}

// NamesOneUser reports whether uid, as the kernel gave it to us, stands for one
// user. Otherwise it stands for all those that our user namespace does not map.
func NamesOneUser(uid uint32) (bool, error) {
	if uid != overflowUID() {
		return true, nil
	}
	userMap, err := userMapFile.read()
	return mapsAllUsers(userMap), err
}

// IsOwnerOrRoot reports whether uid is root or the user that we run as.
func IsOwnerOrRoot(uid uint32) bool {
	if uid != 0 && int(uid) != os.Geteuid() {
		return false
	}
	one, _ := NamesOneUser(uid) // whoever is not known to be must pass the firewall
	return one
}

// MayLockAnything reports whether the process has CAP_IPC_LOCK where it counts,
// which is in the first user namespace.
func MayLockAnything() bool {
	if userMap, _ := userMapFile.read(); userMap != "" && !mapsAllUsers(userMap) {
		return false
	}
	var caps [2]unix.CapUserData
	err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &caps[0])
	return err == nil && caps[0].Effective&(1<<unix.CAP_IPC_LOCK) != 0
}
