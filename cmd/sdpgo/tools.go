package main

import (
	"encoding/json"
	"fmt"
	"go/parser"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime/debug"
	"slices"
	"strconv"
	"strings"
)

// A wrapper runs one of the toolchain's tools, for a go command whose GOROOT is root.
type wrapper func(tool command, root string, n notes) (status int, err error)

// In the second GOROOT these tools are links to sdpgo. That leaves -toolexec to the user.
var wrappedTools = map[string]wrapper{"link": link, "cover": cover}

// notes are what sdpgo leaves in the second GOROOT for the wrappers.
type notes struct {
	GOROOT, GOTOOLDIR string // the real ones
	Modules           string
}

const notesName = "sdpgo/notes.json"

func readNotes(root string) (n notes, err error) {
	text, err := os.ReadFile(filepath.Join(root, notesName))
	if err != nil {
		return n, err
	}
	return n, json.Unmarshal(text, &n)
}

// addTools puts sdpgo in the place of the wrapped tools.
func (t tree) addTools(tc *toolchain, modules string) error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	for name := range wrappedTools {
		if tool, err := exec.LookPath(filepath.Join(tc.GOTOOLDIR, name)); err == nil { // if it is missing, go says so
			t["pkg/tool/"+filepath.Base(tc.GOTOOLDIR)+"/"+filepath.Base(tool)] = file{target: self}
		}
	}
	text, err := json.Marshal(notes{tc.GOROOT, tc.GOTOOLDIR, modules})
	t[notesName] = file{text: text}
	return err
}

// runTool is for an sdpgo that was called as ROOT/pkg/tool/HOST/NAME.
func runTool(calledAs string, wrap wrapper, args []string) (status int, err error) {
	root := filepath.Join(calledAs, "../../../..")
	n, err := readNotes(root)
	if err != nil {
		return 0, err
	}
	return wrap(command{filepath.Join(n.GOTOOLDIR, filepath.Base(calledAs)), args, os.Environ()}, root, n)
}

// flagValue returns the value that the go command has given to a tool's flag.
func flagValue(args []string, flag string) string {
	if len(args) == 1 && strings.HasPrefix(args[0], "@") { // a long list comes in a file
		text, _ := os.ReadFile(args[0][1:]) // the tool reports a failure
		args = strings.Split(string(text), "\n")
	}
	if i := slices.Index(args, flag); i >= 0 && i+1 < len(args) {
		return args[i+1]
	}
	return ""
}

var modinfoLine = regexp.MustCompile(`(?m)^modinfo (".*")$`)

// link adds the library's modules to the build info of a program that has it. The go
// command takes them for parts of the standard library.
func link(tool command, _ string, n notes) (status int, err error) {
	if os.Getenv("GOROOT") != "" { // -trimpath empties it
		// Debuggers and runtime.GOROOT need a folder that lasts.
		tool.env = append(environWithout("GOROOT"), "GOROOT="+n.GOROOT)
	}
	name := flagValue(tool.args, "-importcfg")
	text, _ := os.ReadFile(name) // the tool reports a failure
	inputs, line := string(text), modinfoLine.FindSubmatchIndex(text)
	if line == nil || !strings.Contains(inputs, "packagefile "+relocate(hookPackage)+"=") {
		return tool.become()
	}
	info, err := addModules(inputs[line[2]:line[3]], n.Modules)
	if err != nil {
		return 0, fmt.Errorf("cannot add sdpnet to the build info: %w", err)
	}
	if err := os.WriteFile(name, []byte(inputs[:line[2]]+info+inputs[line[3]:]), 0o666); err != nil {
		return 0, err
	}
	return tool.become()
}

// addModules edits quoted build info. A module that the program has in another
// version is named twice, since both are there.
func addModules(quoted, modules string) (string, error) {
	const marker = 16 // bytes at each end, by which tools find the info
	text, err := strconv.Unquote(quoted)
	if err != nil || len(text) < 2*marker {
		return "", fmt.Errorf("the linker was given %s", quoted)
	}
	info, err := debug.ParseBuildInfo(text[marker : len(text)-marker])
	if err != nil {
		return "", err
	}
	added, err := debug.ParseBuildInfo(modules)
	if err != nil {
		return "", err
	}
	for _, m := range added.Deps {
		same := func(d *debug.Module) bool { return d.Path == m.Path && d.Version == m.Version }
		if !same(&info.Main) && !slices.ContainsFunc(info.Deps, same) {
			info.Deps = append(info.Deps, m)
		}
	}
	slices.SortStableFunc(info.Deps, func(a, b *debug.Module) int { return strings.Compare(a.Path, b.Path) })
	return strconv.Quote(text[:marker] + info.String() + text[len(text)-marker:]), nil
}

// cover keeps the library and the hooks out of a coverage profile, as go tool cover
// could not find their source. The tool is given empty files in their place, and
// then the compiler gets them as they are.
func cover(tool command, root string, _ notes) (status int, err error) {
	list, err := os.ReadFile(flagValue(tool.args, "-outfilelist"))
	if err != nil {
		return tool.become()
	}
	outputs := strings.Split(strings.TrimSpace(string(list)), "\n")[1:] // the first holds the counters
	inputs := tool.args[max(len(tool.args)-len(outputs), 0):]
	ours := map[string][]byte{}
	for i, input := range inputs {
		name, _ := filepath.Rel(root, input)
		if name = filepath.ToSlash(name); name != hooksName && name != syscallHooksName && !strings.HasPrefix(name, "src/"+relocated) {
			continue
		}
		text, err := os.ReadFile(input)
		if err != nil {
			return 0, err
		}
		s, err := parse(input, text, parser.PackageClauseOnly)
		if err != nil {
			return 0, err
		}
		ours[outputs[i]] = append([]byte("//line "+input+":1:1\n"), text...)
		inputs[i] = outputs[i] + ".empty.go"
		if err := os.WriteFile(inputs[i], []byte("package "+s.Name.Name+"\n"), 0o666); err != nil {
			return 0, err
		}
	}
	if status, err := tool.run(); status != 0 || err != nil {
		return status, err
	}
	for output, text := range ours {
		if err := os.WriteFile(output, text, 0o666); err != nil {
			return 0, err
		}
	}
	return 0, nil
}
