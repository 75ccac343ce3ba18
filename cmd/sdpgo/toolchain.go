package main

import (
	"bytes"
	"encoding/json"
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
	GOROOT, GOVERSION, GOOS, GOCACHE, GOFLAGS string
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

var switchNotice = regexp.MustCompile(`(?m)^go: .*; switching to (go\S+)$`)

// findToolchain follows the go command's own choice of toolchain for args.
func findToolchain(dir string, args []string) (*toolchain, error) {
	query := exec.Command("go", "env", "-json", "GOROOT", "GOVERSION", "GOOS", "GOCACHE", "GOFLAGS")
	query.Dir, query.Stderr = dir, os.Stderr

	// The module of a pkg@version may ask for a newer Go, which only a dry run
	// reveals. If that fails, the real run will say why.
	if (args[0] == "install" || args[0] == "run") && slices.ContainsFunc(args, func(s string) bool { return strings.Contains(s, "@") }) {
		dryRun := exec.Command("go", slices.Insert(slices.Clone(args), 1, "-n")...)
		dryRun.Dir = dir
		out, _ := dryRun.CombinedOutput()
		if notices := switchNotice.FindAllSubmatch(out, -1); notices != nil {
			last := notices[len(notices)-1]
			fmt.Fprintf(os.Stderr, "%s\n", last[0])
			query.Env = append(query.Environ(), "GOTOOLCHAIN="+string(last[1]))
		}
	}

	out, err := query.Output()
	if err != nil {
		return nil, fmt.Errorf("go env: %w", err)
	}
	tc := new(toolchain)
	return tc, json.Unmarshal(out, tc)
}

// run returns the output of a go command that neither the user's module nor
// the user's build flags affect.
func (tc *toolchain) run(dir string, args ...string) ([]byte, error) {
	flags := "-buildvcs=false" // an empty GOFLAGS would give way to the one from "go env -w"
	if strings.Contains(tc.GOFLAGS, "-modcacherw") {
		flags += " -modcacherw"
	}
	var stderr bytes.Buffer
	cmd := exec.Command(tc.command(), args...)
	cmd.Dir, cmd.Stderr = dir, &stderr
	cmd.Env = append(cmd.Environ(), "GOROOT="+tc.GOROOT, "GOTOOLCHAIN=local", "GO111MODULE=on", "GOWORK=off", "GOFLAGS="+flags)
	out, err := cmd.Output()
	if err != nil {
		return out, fmt.Errorf("go %s: %w\n%s", args[0], err, bytes.TrimSpace(stderr.Bytes()))
	}
	return out, nil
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
