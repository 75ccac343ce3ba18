package main

import (
	"fmt"
	"net"
	"os"
	"strconv"

	"github.com/sdpnet/sdpnet"
)

// firstPassedFD is where a service manager puts the first socket.
const firstPassedFD = 3

// passedSockets returns how many sockets systemd has passed to this process, by
// the rules of sd_listen_fds(3).
func passedSockets() int {
	n, err := strconv.Atoi(os.Getenv("LISTEN_FDS"))
	if err != nil || os.Getenv("LISTEN_PID") != strconv.Itoa(os.Getpid()) {
		return 0
	}
	return max(n, 0)
}

// passedListeners takes those sockets, and adds the fast paths to the TCP ones.
func passedListeners() ([]net.Listener, error) {
	var listeners []net.Listener
	for i := range passedSockets() {
		f := os.NewFile(uintptr(firstPassedFD+i), "LISTEN_FDS")
		if !isListening(f) {
			return nil, fmt.Errorf("descriptor %d, which LISTEN_FDS names, is not a listening socket: the unit needs ListenStream= and Accept=no", firstPassedFD+i)
		}
		l, err := net.FileListener(f)
		f.Close()
		if tcp, ok := l.(*net.TCPListener); ok {
			l, err = sdpnet.Upgrade(tcp)
		}
		if err != nil {
			return nil, fmt.Errorf("descriptor %d, which LISTEN_FDS names: %w", firstPassedFD+i, err)
		}
		listeners = append(listeners, l)
	}
	return listeners, nil
}
