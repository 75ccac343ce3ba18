package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"go/version"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

// releases are those of Go whose package net the hooks have been read against and tried with.
var releases = []string{"go1.26", "go1.27"}

// A toolchain is what "go env" says of the Go that a plain build would use.
type toolchain struct {
	GOROOT, GOVERSION, GOTOOLDIR, GOCACHE, GOTMPDIR string
	GOOS, GOFLAGS, CGO_ENABLED, CGO_LDFLAGS         string //nolint:revive,staticcheck // these are the variables' names
}

func (tc *toolchain) command() string { return filepath.Join(tc.GOROOT, "bin", "go") }

func (tc *toolchain) checkRelease() error {
	// A version may go on to name experiments or a vendor.
	release, _, _ := strings.Cut(tc.GOVERSION, " ")
	if slices.Contains(releases, version.Lang(release)) {
		return nil
	}
	return fmt.Errorf("this sdpgo knows package net of %s, not of %s: install a newer sdpgo, or set GOTOOLCHAIN to a release that it knows",
		strings.Join(releases, " and "), tc.GOVERSION)
}

// An sdpgo that finds probeVariable set exits at once, with probeStatus. That tells
// it from the real go, whether a link, a copy or a script has given it that name.
const (
	probeVariable = "SDPGO_PROBE"
	probeStatus   = 86
)

// findGo returns the first go on PATH that is not sdpgo.
func findGo() (string, error) {
	for _, dir := range filepath.SplitList(os.Getenv("PATH")) {
		program, err := exec.LookPath(filepath.Join(dir, "go"))
		if err != nil || !filepath.IsAbs(dir) {
			continue
		}
		probe := exec.Command(program, "version")
		probe.Env = append(probe.Environ(), probeVariable+"=1", "GOTOOLCHAIN=local")
		if _ = probe.Run(); probe.ProcessState.ExitCode() != probeStatus { // the real run reports any other failure
			return program, nil
		}
	}
	return "", errors.New("the real go command is not on PATH")
}

var switchNotice = regexp.MustCompile(`(?m)^go: .*; switching to (go\S+)$`)

// toolchain follows the go command's own choice of toolchain for b.
func (b request) toolchain() (*toolchain, error) {
	query := exec.Command(b.realGo, "env", "-json",
		"GOROOT", "GOVERSION", "GOTOOLDIR", "GOCACHE", "GOTMPDIR", "GOOS", "GOFLAGS", "CGO_ENABLED", "CGO_LDFLAGS")
	query.Dir, query.Stderr = b.dir, os.Stderr

	// The module of a pkg@version may ask for a newer Go, which only a dry run reveals.
	if (b.args[0] == "install" || b.args[0] == "run") && strings.Contains(strings.Join(b.args, " "), "@") {
		if notices := switchNotice.FindAllStringSubmatch(b.dryRun(), -1); notices != nil {
			last := notices[len(notices)-1]
			fmt.Fprintln(os.Stderr, last[0])
			query.Env = append(query.Environ(), "GOTOOLCHAIN="+last[1])
		}
	}

	out, err := query.Output()
	if err != nil {
		return nil, fmt.Errorf("go env: %w", err)
	}
	tc := new(toolchain)
	if err := json.Unmarshal(out, tc); err != nil {
		return nil, fmt.Errorf("go env: %w", err)
	}
	if outer, err := readNotes(tc.GOROOT); err == nil { // another sdpgo has set GOROOT, and runs this one
		tc.GOROOT, tc.GOTOOLDIR = outer.GOROOT, outer.GOTOOLDIR
	}
	return tc, nil
}

// dryRun returns what the plain go command says that it would do. If that fails,
// the real run will say why.
func (b request) dryRun(flags ...string) string {
	cmd := exec.Command(b.realGo, slices.Concat(b.args[:1], []string{"-n"}, flags, b.args[1:])...)
	cmd.Dir = b.dir
	out, _ := cmd.CombinedOutput()
	return string(out)
}

// cutDirFlag takes out go's -C flag, which is the first flag, before or after
// the command.
func cutDirFlag(args []string) (dir string, rest []string) {
	for i := range min(len(args), 2) {
		name, value, joined := strings.Cut(args[i], "=")
		switch {
		case name != "-C" && name != "--C":
		case joined:
			return value, slices.Concat(args[:i], args[i+1:])
		case i+1 < len(args):
			return args[i+1], slices.Concat(args[:i], args[i+2:])
		}
	}
	return "", args
}
