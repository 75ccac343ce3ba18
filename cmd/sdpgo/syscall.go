package main

import (
	_ "embed"
	"fmt"
	"go/ast"
	"go/parser"
	"os"
	"path/filepath"
)

//go:embed _syscall/hooks.go
var syscallHooksFile []byte

const syscallHooksName = "src/syscall/sdpgo.go"

// noteOtherCall begins RawSyscall6, through which every system call passes. It calls
// nothing, since the stack must not grow there.
const noteOtherCall = "if taps, fd := SdpgoTaps, a1; taps != nil { if trap == SYS_SPLICE { fd = a3 }; " +
	"if taps[uint8(fd)].Key == fd+1 { taps[uint8(fd)].Other = true } };"

// addSyscall lets a callback of RawConn.Read be served from a link with no system
// call, which is how gRPC reads: see stream.Tap.
func (t tree) addSyscall(goroot string) error {
	t[syscallHooksName] = file{text: syscallHooksFile}
	err := t.editFunction(goroot, "src/syscall/syscall_unix.go", "Read", func(s *source, f *ast.FuncDecl) {
		s.insert(f.Name.Pos(), "plain_")
	})
	if err != nil {
		return err
	}
	return t.editFunction(goroot, "src/syscall/syscall_linux.go", "RawSyscall6", func(s *source, f *ast.FuncDecl) {
		s.insert(f.Body.Lbrace+1, noteOtherCall)
	})
}

// editFunction adds a file of goroot, with one of its functions changed.
func (t tree) editFunction(goroot, name, function string, change func(*source, *ast.FuncDecl)) error {
	text, err := os.ReadFile(filepath.Join(goroot, name))
	if err != nil {
		return err
	}
	s, err := parse(name, text, parser.ParseComments)
	if err != nil {
		return err
	}
	for _, decl := range s.Decls {
		if f, ok := decl.(*ast.FuncDecl); ok && f.Recv == nil && f.Body != nil && f.Name.Name == function {
			change(s, f)
			t[name] = file{text: s.edited()}
			return nil
		}
	}
	return fmt.Errorf("%s does not declare %s", name, function)
}
