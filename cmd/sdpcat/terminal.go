package main

import (
	"fmt"
	"os"
	"strings"
	"unicode"
)

// A statusLine is one line of progress on standard error, written over and
// over. It writes nothing unless that is a terminal.
type statusLine struct {
	enabled bool
	width   int
}

func newStatusLine() *statusLine { return &statusLine{enabled: isTerminal(os.Stderr)} }

func (s *statusLine) show(text string) {
	if s.enabled {
		s.width = max(s.width, len(text))
		fmt.Fprintf(os.Stderr, "%-*s\r", s.width, text)
	}
}

func (s *statusLine) clear() {
	if s.width > 0 {
		s.show("")
		s.width = 0
	}
}

// printable keeps text that another process chose from steering the terminal.
func printable(s string) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsPrint(r) {
			return r
		}
		return '?'
	}, s)
}
