package main

import (
	"debug/buildinfo"
	"debug/elf"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/sdpnet/sdpnet/internal/config"
)

// preload puts the shim in the environment, unless the settings or the program leave it
// nothing to do.
func preload(program string) error {
	cfg, err := config.Default()
	switch {
	case err != nil:
		return err
	case !cfg.Allowed.Has(config.TCP):
		return errors.New("SDPNET_TRANSPORTS leaves out tcp, on which each of the program's connections begins")
	case cfg.Allowed.Has(config.RDMA) && !cfg.Allowed.Has(config.SHM):
		return errors.New("SDPNET_TRANSPORTS asks for rdma, but sdprun has only shared memory; add shm, or use off")
	case !cfg.Allowed.Has(config.SHM):
		return nil
	}
	if why := outOfReach(program); why != "" {
		fmt.Fprintf(os.Stderr, "sdprun: %s %s, so sdprun leaves it on TCP\n", program, why)
		return nil
	}
	shim, err := findShim()
	if err != nil {
		return err
	}
	if strings.ContainsAny(shim, ": ") {
		return fmt.Errorf("the dynamic linker cannot preload %q, for its space or colon; use sdprun -install", shim)
	}
	return os.Setenv("LD_PRELOAD", strings.TrimSpace(os.Getenv("LD_PRELOAD")+" "+shim))
}

// outOfReach says why the shim would not see a program's calls, or nothing.
func outOfReach(program string) string {
	var st unix.Stat_t
	if unix.Stat(program, &st) == nil &&
		(st.Mode&unix.S_ISUID != 0 && int(st.Uid) != os.Getuid() || st.Mode&unix.S_ISGID != 0 && int(st.Gid) != os.Getgid()) {
		return "is setuid or setgid"
	}
	if _, err := unix.Getxattr(program, "security.capability", nil); err == nil && os.Getuid() != 0 {
		return "has file capabilities"
	}
	file, err := elf.Open(program)
	if err != nil {
		return "" // a script, whose commands may gain
	}
	defer func() { _ = file.Close() }()
	if _, err := buildinfo.ReadFile(program); err == nil {
		return "is written in Go and needs sdpgo instead"
	}
	for _, p := range file.Progs {
		if p.Type != elf.PT_INTERP {
			continue
		}
		if linker, _ := io.ReadAll(p.Open()); file.Class != elf.ELFCLASS64 || !strings.Contains(string(linker), "ld-linux") {
			return "does not use this machine's glibc"
		}
		return ""
	}
	return "is linked statically"
}

func become(program string, args []string) error {
	return &os.PathError{Op: "exec", Path: program, Err: syscall.Exec(program, args, os.Environ())}
}
