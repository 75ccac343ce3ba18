package main

import (
	"context"
	"errors"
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

// processFlags are those with which ls, stats, down and up choose whom to ask.
type processFlags struct {
	here    *bool
	process *string
}

func (fs flagSet) processFlags() processFlags {
	return processFlags{
		here:    fs.Bool("here", false, "look only in this network namespace, even as root"),
		process: fs.String("process", "", "choose only the process that has this `PID` or command name"),
	}
}

func (f processFlags) ask(q status.Query) ([]status.Process, error) {
	ctx, cancel := context.WithTimeout(context.Background(), askTimeout)
	defer cancel()
	q.Everywhere, q.Process = !*f.here, *f.process
	return status.Ask(ctx, q)
}

// streamFlags are those with which ls, down and up choose streams. Each is zero unless it is given.
type streamFlags struct {
	port      uint16
	transport string
}

func (fs flagSet) streamFlags() *streamFlags {
	f := new(streamFlags)
	fs.Func("p", "choose only what has this local or remote `PORT`", func(s string) error {
		port, err := strconv.ParseUint(s, 10, 16)
		if f.port = uint16(port); err != nil {
			return errors.New("it is not a port")
		}
		return nil
	})
	fs.Func("net", "choose only what uses this `TRANSPORT`: shm, rdma or tcp", func(s string) error {
		f.transport = strings.ToLower(s)
		if !slices.Contains([]string{"", "shm", "rdma", "tcp"}, f.transport) {
			return errors.New("want shm, rdma or tcp")
		}
		return nil
	})
	return f
}

// writeHeading names a process.
func writeHeading(w io.Writer, p status.Identity) {
	text := fmt.Sprintf("%s, pid %d, uid %d", p.Command, p.PID, p.UID)
	if p.Namespace != 0 {
		text += fmt.Sprintf(", net:[%d]", p.Namespace)
	}
	if p.Version != "" {
		text += ", sdpnet " + p.Version
	}
	if p.State != "" {
		text += ": " + string(p.State)
	}
	writeWrapped(w, "", text)
}

// writeOrders shows what an operator has asked of a process.
func writeOrders(w io.Writer, orders []status.Order) {
	for _, o := range orders {
		writeWrapped(w, "  ", "held by "+describeOrder(o))
	}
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
