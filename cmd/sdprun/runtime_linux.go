package main

import (
	"embed"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strings"

	"golang.org/x/sys/unix"
)

//go:embed _runtime
var additions embed.FS

const syscalls = "internal/runtime/syscall/linux/"

// An edit replaces the first such text in a file of Go's own source.
type edit struct{ file, old, new string }

func prologue(file, header, code string) edit { return edit{file, header, header + code + ";"} }

// edits make Go's runtime a guest in the program's process. As it comes, it would take
// the program's signals, change its handlers and its environment, and lose descriptors to it.
var edits = []edit{
	prologue("runtime/signal_unix.go", "func initsig(preinit bool) {", "return"),
	prologue("runtime/signal_unix.go", "func preemptM(mp *m) {", "return"),
	// The C library sends 32 and 33 to every thread, as for setuid. The shim's crash.c sends 16.
	prologue("runtime/signal_unix.go", "func blockableSig(sig uint32) bool {", "return sig != 16 && sig != 32 && sig != 33 || getg().m.isextra"),
	prologue("runtime/signal_unix.go", "func minitSignalStack() {", "if getg().m.isextra { return }; nameEngineThread()"),
	prologue("runtime/env_posix.go", "func setenv_c(k string, v string) {", "return"),
	prologue("runtime/env_posix.go", "func unsetenv_c(k string) {", "return"),
	prologue("runtime/proc.go", "func sysmon() {", "slackenSysmon()"),
	// A signal's frame can land on the stack of a call from C, before the shim puts the signal off.
	{"runtime/proc.go", "gp := malg(4096)", "gp := malg(250 << 10)"},
	prologue("runtime/stack.go", "func shrinkstack(gp *g) {", "return"),
	// Asking for the bounds of a stack calls malloc, which a signal handler may have interrupted.
	{"runtime/cgocall.go", "_cgo_getstackbound != nil", "false"},
	// Package syscall would raise the program's limit on descriptors.
	prologue("syscall/rlimit.go", "func init() {", "return"),
	{syscalls + "syscall_linux.go", "func Syscall6(", "func bareSyscall6("},
	{syscalls + "asm_linux_" + runtime.GOARCH + ".s", "TEXT ·Syscall6", "TEXT ·bareSyscall6"},
}

// writeOverlay puts the changed files in dir, and returns the argument of go's -overlay.
func writeOverlay(goroot, dir string) (string, error) {
	descriptors, _ := additions.ReadFile("_runtime/descriptors.go") // they are embedded
	threads, _ := additions.ReadFile("_runtime/threads.go")
	files := map[string]string{
		"runtime/sdprun.go": string(threads),
		syscalls + "sdprun.go": string(descriptors) + fmt.Sprintf(
			"const sysSocket, sysSocketpair, sysAccept4, sysRecvmsg, sysMemfdCreate, sysSignalfd4 = %d, %d, %d, %d, %d, %d\n",
			unix.SYS_SOCKET, unix.SYS_SOCKETPAIR, unix.SYS_ACCEPT4, unix.SYS_RECVMSG, unix.SYS_MEMFD_CREATE, unix.SYS_SIGNALFD4),
	}
	for _, e := range edits {
		if files[e.file] == "" {
			text, err := os.ReadFile(filepath.Join(goroot, "src", e.file))
			if err != nil {
				return "", err
			}
			files[e.file] = string(text)
		}
		if !strings.Contains(files[e.file], e.old) {
			return "", fmt.Errorf("the Go in %s is not one that sdprun knows: its %s lacks %q", goroot, e.file, e.old)
		}
		files[e.file] = strings.Replace(files[e.file], e.old, e.new, 1)
	}
	replace := map[string]string{}
	for name, text := range files {
		changed := filepath.Join(dir, "_"+strings.ReplaceAll(name, "/", "-"))
		replace[filepath.Join(goroot, "src", name)] = changed
		if err := os.WriteFile(changed, []byte(text), 0o666); err != nil {
			return "", err
		}
	}
	overlay := filepath.Join(dir, "overlay.json")
	text, _ := json.Marshal(map[string]any{"Replace": replace}) // strings cannot fail
	return overlay, os.WriteFile(overlay, text, 0o666)
}
