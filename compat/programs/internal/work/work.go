// Package work is how the runner gives a client its work, one JSON value each
// way on standard input and output.
package work

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
)

// An Order asks for an operation to be repeated, Count times by each caller and
// for at least Duration.
type Order struct {
	Operation string
	Callers   int
	Size      int // of a value or message, in bytes
	Count     int
	Duration  time.Duration
}

// A Result counts operations whose answers were right.
type Result struct {
	Operations int64
	Elapsed    time.Duration
}

// An Operation prepares one caller, and returns the step that it repeats. The
// step sends value, which changes each time, and checks what comes back.
type Operation func(ctx context.Context, caller int, value []byte) (step func() error, err error)

// Serve carries out orders until standard input ends.
func Serve(operations map[string]Operation) error {
	for in := json.NewDecoder(os.Stdin); ; {
		var order Order
		if err := in.Decode(&order); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		result, err := order.run(operations[order.Operation])
		if err != nil {
			return fmt.Errorf("%s: %w", order.Operation, err)
		}
		if err := json.NewEncoder(os.Stdout).Encode(result); err != nil {
			return err
		}
	}
}

func (o Order) run(operation Operation) (Result, error) {
	ctx, cancel := context.WithTimeout(context.Background(), o.Duration+5*time.Minute)
	defer cancel()
	group, ctx := errgroup.WithContext(ctx)
	var (
		done    atomic.Int64
		expired atomic.Bool
		callers []func() error
	)
	for caller := range o.Callers {
		value := make([]byte, o.Size)
		for i := range value {
			value[i] = byte(caller + i%251)
		}
		step, err := operation(ctx, caller, value)
		if err != nil {
			return Result{}, err
		}
		callers = append(callers, func() error {
			n := 0
			for ; n < o.Count || !expired.Load(); n++ {
				value[n%len(value)]++
				if err := step(); err != nil {
					return err
				}
			}
			done.Add(int64(n))
			return nil
		})
	}
	start := time.Now()
	time.AfterFunc(o.Duration, func() { expired.Store(true) })
	for _, caller := range callers {
		group.Go(caller)
	}
	err := group.Wait()
	return Result{done.Load(), time.Since(start)}, err
}

// Expect returns an error unless got is want.
func Expect(got, want []byte) error {
	if string(got) != string(want) {
		return fmt.Errorf("the answer of %d bytes is not the value of %d bytes that was sent", len(got), len(want))
	}
	return nil
}
