package main

import (
	"cmp"
	"go/ast"
	"go/parser"
	"go/token"
	"slices"
)

// A source is a parsed Go file, and the edits to be made to its text. No edit
// adds or removes a line, so line numbers stay right.
type source struct {
	*ast.File
	fileSet *token.FileSet
	text    []byte
	edits   []edit
}

type edit struct {
	from, to token.Pos
	text     string
}

func parse(name string, text []byte, mode parser.Mode) (*source, error) {
	s := &source{fileSet: token.NewFileSet(), text: text}
	var err error
	s.File, err = parser.ParseFile(s.fileSet, name, text, mode|parser.SkipObjectResolution)
	return s, err
}

func (s *source) replace(n ast.Node, text string) {
	s.edits = append(s.edits, edit{n.Pos(), n.End(), text})
}

func (s *source) insert(at token.Pos, text string) {
	s.edits = append(s.edits, edit{at, at, text})
}

// edited returns the text with the edits made.
func (s *source) edited() []byte {
	slices.SortFunc(s.edits, func(a, b edit) int { return cmp.Compare(a.from, b.from) })
	var out []byte
	done := 0
	for _, e := range s.edits {
		out = append(append(out, s.text[done:e.from-s.FileStart]...), e.text...)
		done = int(e.to - s.FileStart)
	}
	return append(out, s.text[done:]...)
}
