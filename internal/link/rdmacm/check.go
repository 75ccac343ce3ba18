package rdmacm

import (
	"errors"
	"fmt"
	"io/fs"
	"math"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/sdpnet/sdpnet/internal/config"
	"github.com/sdpnet/sdpnet/internal/verbs"
	"github.com/sdpnet/sdpnet/physreg"
)

// LoadLibraries opens libibverbs and librdmacm, or says why it cannot.
func LoadLibraries() error {
	if verbs.Built {
		// They and their drivers are looked for only once in a process's life.
		if err := shortOfDescriptors(); err != nil {
			return err
		}
	}
	switch err := verbs.Load(); {
	case err == nil:
		return nil
	case errors.Is(err, verbs.ErrNotBuilt):
		return errNotBuilt
	default:
		return &config.Unavailable{
			Cause:  "the RDMA libraries cannot be loaded",
			Remedy: "apt install libibverbs1 librdmacm1 ibverbs-providers",
			Err:    err,
		}
	}
}

var (
	errNotBuilt = &config.Unavailable{Cause: "this build has no RDMA", Remedy: "build for Linux with CGO_ENABLED=1"}

	errNoDevice = &config.Unavailable{
		Cause:  "this host has no RDMA device",
		Remedy: "load the card's driver, or add Soft-RoCE: rdma link add rxe0 type rxe netdev eth0",
		Err:    syscall.ENODEV,
	}
)

// shortOfDescriptors returns an error if the libraries could not open what they
// need. They would report that as a missing library or device.
func shortOfDescriptors() error {
	const needed = 8
	for range needed {
		f, err := os.Open("/")
		if errors.Is(err, syscall.EMFILE) {
			return Explain("opening the libraries and the device", syscall.EMFILE)
		}
		if err == nil {
			defer f.Close()
		}
	}
	return nil
}

const cmNode = "/dev/infiniband/rdma_cm"

// hasDevice asks sysfs. Without it, the libraries have to find out.
func hasDevice() bool {
	devices, err := os.ReadDir("/sys/class/infiniband")
	if errors.Is(err, fs.ErrNotExist) {
		_, err = os.Stat(cmNode)
		return err == nil
	}
	return err != nil || len(devices) > 0
}

// explainChannel says why the connection manager could not be opened.
func explainChannel(err error) error {
	const cause = "the RDMA connection manager cannot be opened"
	if errors.Is(err, syscall.EMFILE) || errors.Is(err, syscall.ENFILE) {
		return Explain("rdma_create_event_channel", err)
	}
	f, openErr := os.OpenFile(cmNode, os.O_RDWR, 0)
	switch {
	case errors.Is(openErr, fs.ErrNotExist):
		return &config.Unavailable{Cause: cause, Remedy: "modprobe rdma_ucm; in a container, pass /dev/infiniband in", Err: openErr}
	case errors.Is(openErr, fs.ErrPermission):
		return &config.Unavailable{Cause: cause, Remedy: "chmod a+rw " + cmNode + " /dev/infiniband/uverbs*", Err: openErr}
	case openErr != nil:
		return Explain("rdma_create_event_channel", openErr)
	}
	f.Close()
	if denied := deniedDevice(); denied != nil {
		return denied
	}
	return &config.Unavailable{
		Cause:  "libibverbs can use none of this host's RDMA devices",
		Remedy: "apt install ibverbs-providers; modprobe ib_uverbs",
		Err:    err,
	}
}

// Explain turns the failure of a step of the set-up into a cause and a remedy.
func Explain(step string, err error) error {
	u := &config.Unavailable{Cause: "RDMA set-up failed in " + step, Err: err}
	call, _ := errors.AsType[*os.SyscallError](err)
	switch limit := physreg.Limit(); {
	case errors.Is(err, syscall.ENOMEM) && limit < math.MaxInt64 && call != nil && call.Syscall == "ibv_reg_mr":
		pinned, _ := physreg.Totals()
		u.Cause = fmt.Sprintf("the memlock limit of %d KiB leaves no room for RDMA buffers, with %d KiB pinned", limit>>10, pinned>>10)
		u.Remedy = "ulimit -l unlimited, or LimitMEMLOCK=infinity in the service's unit"
	case errors.Is(err, syscall.ENOMEM) && limit < math.MaxInt64 && call == nil && strings.Contains(step, "_create_"):
		u.Remedy = fmt.Sprintf("a card's queues count against the memlock limit, which is %d KiB: ulimit -l", limit>>10)
	case errors.Is(err, syscall.EMFILE):
		u.Remedy = "raise the limit on descriptors: ulimit -n"
	case errors.Is(err, syscall.EACCES) && credentialsChanged():
		return ErrCredentials
	}
	return u
}

// deniedDevice returns the failure to open a device's file, if there is one. librdmacm
// reports such a device as missing.
func deniedDevice() error {
	nodes, _ := filepath.Glob("/dev/infiniband/uverbs*")
	for _, node := range nodes {
		f, err := os.OpenFile(node, os.O_RDWR, 0)
		if errors.Is(err, fs.ErrPermission) {
			return &config.Unavailable{Cause: "an RDMA adapter cannot be opened", Remedy: "chmod a+rw " + node, Err: err}
		}
		f.Close()
	}
	return nil
}
