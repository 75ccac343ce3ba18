package main

import (
	"context"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/sdpnet/sdpnet/internal/status"
)

const (
	askTimeout  = 10 * time.Second
	screenWidth = 80
)

// processFlags are those with which ls and stats choose whom to ask.
type processFlags struct {
	here    *bool
	process *string
}

func (fs flagSet) processFlags() processFlags {
	return processFlags{
		here:    fs.Bool("here", false, "look only in this network namespace, even as root"),
		process: fs.String("process", "", "show only the process that has this `PID` or command name"),
	}
}

func (f processFlags) ask() ([]status.Process, error) {
	ctx, cancel := context.WithTimeout(context.Background(), askTimeout)
	defer cancel()
	list := status.ListEverywhere
	if *f.here {
		list = status.List
	}
	processes, err := list(ctx)
	return slices.DeleteFunc(append([]status.Process{}, processes...), func(p status.Process) bool {
		return *f.process != "" && *f.process != p.Command && *f.process != strconv.Itoa(p.PID)
	}), err
}

// writeHeading names a process.
func writeHeading(w io.Writer, p status.Identity) {
	text := fmt.Sprintf("%s, pid %d, uid %d", p.Command, p.PID, p.UID)
	if p.Namespace != 0 {
		text += fmt.Sprintf(", net:[%d]", p.Namespace)
	}
	if p.State != "" {
		text += ": " + string(p.State)
	}
	writeWrapped(w, "", text)
}

// writeWrapped writes lead and then text, which another process may have chosen,
// in lines that fit the screen.
func writeWrapped(w io.Writer, lead, text string) {
	room := screenWidth - utf8.RuneCountInString(lead)
	for rest := []rune(printable(text)); len(rest) > 0; lead = strings.Repeat(" ", screenWidth-room) {
		end, next := min(len(rest), room), min(len(rest), room)
		for i := room; i > 0 && len(rest) > room; i-- {
			if rest[i] == ' ' {
				end, next = i, i+1
				break
			}
		}
		fmt.Fprintln(w, lead+string(rest[:end]))
		rest = rest[next:]
	}
}
