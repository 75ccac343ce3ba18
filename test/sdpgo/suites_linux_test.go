package sdpgo

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"log"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sdpnet/sdpnet/internal/status"
	"github.com/sdpnet/sdpnet/internal/test/testenv"
)

// A suite is another project's tests.
type suite struct {
	dir, pkg string
	flags    []string

	// exceptions has a pattern for the one kind of complaint that each of these tests
	// may make. They watch package net's private hooks for a call that a stream does not make.
	exceptions map[string]string

	// leastBytes is far below what a run moves over shared memory.
	leastBytes uint64
}

// Most connections of a test are too short to move by themselves. So they are
// made to move at once, and then up and down at random.
var moves = []string{"eager", "random"}

func TestGoSuites(t *testing.T) {
	needSlowTests(t)
	const noSendfile = "internal/poll.SendFile was not called"
	for _, s := range []suite{
		{pkg: "net", leastBytes: 1 << 10, exceptions: map[string]string{
			"TestSendfile":                        noSendfile,
			"TestSendfileWithExactLimit":          noSendfile,
			"TestSendfileWithLimitLargerThanFile": noSendfile,
			"TestSendfileParts":                   noSendfile,
			"TestSendfileSeeked":                  noSendfile,
			"TestSplice":                          "expected poll.Splice to be called",
			"TestBuffers_WriteTo":                 "write calls = 0 |writev call sum  = 0;",
		}},
		{pkg: "net/http", leastBytes: 1 << 20},
		{pkg: "crypto/tls", leastBytes: 1 << 10},
	} {
		s.flags = []string{"-short"}
		for _, move := range moves {
			t.Run(strings.ReplaceAll(s.pkg, "/", "_")+"/"+move, func(t *testing.T) { s.check(t, move) })
		}
	}
}

func TestGRPCSuite(t *testing.T) {
	needSlowTests(t)
	if !testenv.Long() {
		t.Skip("needs SDPNET_TEST_LONG=1")
	}
	run(t, "../../compat", nil, "go", "mod", "download", "google.golang.org/grpc")
	dir := run(t, "../../compat", nil, "go", "list", "-m", "-f", "{{.Dir}}", "google.golang.org/grpc")
	suite{dir: strings.TrimSpace(dir), pkg: "./test", flags: []string{"-timeout=40m"}, leastBytes: 1 << 20}.check(t, "eager")
}

// check fails for each test that passes under go and does not under sdpgo.
func (s suite) check(t *testing.T, move string) {
	testenv.NeedRoot(t, "make a network namespace")
	hooked := s.run(t, sdpgo(t), "SDPNET_TEST_MOVE="+move, "-run=.")
	t.Logf("%d tests passed and %d failed; at least %d bytes were sent or received over shared memory", hooked.passed, len(hooked.failed), hooked.fastBytes)
	assert.Greater(t, hooked.fastBytes, s.leastBytes)

	for _, name := range slices.Sorted(maps.Keys(hooked.failed)) {
		if name == "" {
			t.Errorf("the suite failed:\n%s", hooked.failed[name])
			continue
		}
		if s.excuses(name, hooked.failed[name]) {
			continue
		}
		if move == "random" && name == "TestTCPReadWriteAllocs" {
			continue // it counts the whole process's allocations, and each forced move makes some
		}
		only := "-run=^" + strings.ReplaceAll(name, "/", "$/^") + "$"
		if strings.Contains(hooked.failed[name], "Leaked goroutine") && len(s.run(t, sdpgo(t), "SDPNET_TEST_MOVE="+move, only).failed) == 0 {
			// A socket that a test leaves open keeps a goroutine of ours until it is
			// collected, which a suite's large heap can put off.
			t.Logf("%s passes its leak check only when it runs alone", name)
		} else if len(s.run(t, "go", "SDPNET_TEST_MOVE=", only).failed) > 0 {
			t.Logf("%s fails under go too", name)
		} else {
			t.Errorf("%s fails under sdpgo alone:\n%s", name, hooked.failed[name])
		}
	}
}

var complaints = regexp.MustCompile(`(?m)^ +\w+\.go:\d+: .*`)

func (s suite) excuses(test, output string) bool {
	top, _, _ := strings.Cut(test, "/")
	pattern, listed := s.exceptions[top]
	made, allowed := complaints.FindAllString(output, -1), regexp.MustCompile(pattern)
	return listed && len(made) > 0 && !slices.ContainsFunc(made, func(line string) bool { return !allowed.MatchString(line) })
}

type outcome struct {
	passed    int
	failed    map[string]string // the output of each, or under "" that of a suite that did not finish
	fastBytes uint64
}

// run runs the suite in a network namespace that has only loopback.
func (s suite) run(t *testing.T, with, setting, filter string) outcome {
	self, err := os.Executable()
	require.NoError(t, err)
	totals := filepath.Join(t.TempDir(), "totals")
	cmd := command(s.dir, []string{setting, totalsVariable + "=" + totals}, slices.Concat(
		[]string{with, "test", s.pkg, "-tags=sdpnet_moves", "-json", "-vet=off", "-count=1", filter},
		[]string{"-exec", fmt.Sprintf("%s --net '%s'", testenv.Program(t, "unshare"), self)}, s.flags)...)
	cmd.Stderr = t.Output()
	out, runErr := cmd.Output()

	result := outcome{failed: map[string]string{}}
	output := map[string]string{} // of the tests that have not passed
	for events := json.NewDecoder(bytes.NewReader(out)); events.More(); {
		var e struct{ Action, Test, Output string }
		require.NoError(t, events.Decode(&e))
		output[e.Test] += e.Output
		switch {
		case e.Test == "":
		case e.Action == "pass":
			result.passed++
			delete(output, e.Test)
		case e.Action == "skip":
			delete(output, e.Test)
		case e.Action == "fail":
			// A subtest fails before its parents, which then add nothing.
			if !slices.ContainsFunc(slices.Collect(maps.Keys(result.failed)), func(name string) bool { return strings.HasPrefix(name, e.Test+"/") }) {
				result.failed[e.Test] = output[e.Test]
			}
			delete(output, e.Test)
		}
	}
	// The testing package's last line is a bare PASS or FAIL, unless it crashed.
	finished := slices.ContainsFunc(strings.Split(output[""], "\n"), func(line string) bool { return line == "PASS" || line == "FAIL" })
	if !finished || runErr != nil && len(result.failed) == 0 {
		result.failed[""] = fmt.Sprint(output)
	}
	_, err = fmt.Sscan(string(read(t, totals)), &result.fastBytes)
	require.NoError(t, err)
	return result
}

// totalsVariable makes this binary call watch, and names the file for it.
const totalsVariable = "SDPNET_TEST_TOTALS"

// watch runs a command in a new network namespace, and writes to file how many
// bytes the processes there had moved over shared memory when last it looked.
func watch(file string, args []string) (code int) {
	if out, err := exec.Command("ip", "link", "set", "lo", "up").CombinedOutput(); err != nil {
		log.Fatalf("ip: %v: %s", err, out)
	}
	cmd := exec.Command(args[0], args[1:]...)
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	ctx, cancel := context.WithCancel(context.Background())
	go func() {
		defer cancel()
		if err := cmd.Run(); cmd.ProcessState == nil {
			log.Fatal(err)
		}
	}()
	moved := map[int]uint64{}
	for ; ctx.Err() == nil; time.Sleep(250 * time.Millisecond) {
		processes, _ := status.List(ctx) // a miss only lowers the count
		for _, p := range processes {
			moved[p.PID] = p.Bytes.SHM
		}
	}
	var total uint64
	for _, n := range moved {
		total += n
	}
	if err := os.WriteFile(file, fmt.Append(nil, total), 0o666); err != nil {
		log.Fatal(err)
	}
	return cmd.ProcessState.ExitCode()
}
