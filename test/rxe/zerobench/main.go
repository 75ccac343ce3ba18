// Zerobench compares copying and zero copy over RDMA with bare verbs, between two
// processes on one host, and prints Markdown. scripts/bench-zerocopy runs it in a
// guest.
package main

import (
	"cmp"
	"errors"
	"flag"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/sdpnet/sdpnet"
	"github.com/sdpnet/sdpnet/internal/bench"
)

var (
	host     = flag.String("addr", "192.0.2.1", "an RDMA adapter's `address`")
	rounds   = flag.Int("rounds", 3, "how often to measure each cell")
	volume   = flag.Int("volume", 16, "`MiB` in each measurement; raise it for a real card")
	sizeList = flag.String("sizes", "4,16,64,256,1024,4096,16384", "the sizes of a transfer, in `KiB`")
)

// A column is one way of moving the bytes.
type column struct {
	name    string
	program string // of perftest, or else it is ours:
	mode    sdpnet.ZeroCopyMode
	heap    bool // and not a Buffer
}

var columns = []column{
	{name: "copy", mode: sdpnet.ZeroCopyOff, heap: true},
	{name: "read", mode: sdpnet.ZeroCopyRead},
	{name: "write", mode: sdpnet.ZeroCopyWrite},
	{name: "read, heap", mode: sdpnet.ZeroCopyRead, heap: true},
	{name: "write, heap", mode: sdpnet.ZeroCopyWrite, heap: true},
	{name: "ib_read_bw", program: "ib_read_bw"},
	{name: "ib_write_bw", program: "ib_write_bw"},
}

// A result is one measurement. The counts are for each transfer.
type result struct {
	rate          float64 // MB/s; zero if the device takes no message of that size
	copied        float64 // bytes that went through link buffers
	registrations float64 // at both ends
}

func main() {
	bench.RunIfPeer(receive)
	flag.Parse()
	if err := compare(); err != nil {
		fmt.Fprintln(os.Stderr, "zerobench:", err)
		os.Exit(1)
	}
}

// transfers is how many of a size make a measurement. Small ones are slower.
func transfers(size int) int { return max(*volume<<20/max(size, 64<<10), 5) }

func compare() error {
	var sizes []int
	for field := range strings.SplitSeq(*sizeList, ",") {
		n, err := strconv.Atoi(field)
		if err != nil || n < 1 || n > 1<<20 {
			return fmt.Errorf("bad size %q", field)
		}
		sizes = append(sizes, n<<10)
	}
	if *rounds < 1 {
		return errors.New("-rounds must be at least 1")
	}
	measures := make([]func(size int) (result, error), len(columns))
	for i, c := range columns {
		if measures[i] = c.perftest; c.program == "" {
			s, err := startSender(i)
			if err != nil {
				return err
			}
			defer s.stop()
			measures[i] = s.measure
		}
	}
	table := make([][]result, len(sizes))
	for row, size := range sizes {
		cells := make([][]result, len(columns))
		for range *rounds {
			for i, measure := range measures {
				r, err := measure(size)
				if err != nil {
					return fmt.Errorf("%s, %d bytes: %w", columns[i].name, size, err)
				}
				cells[i] = append(cells[i], r)
			}
		}
		for _, cell := range cells {
			slices.SortFunc(cell, func(a, b result) int { return cmp.Compare(a.rate, b.rate) })
			table[row] = append(table[row], cell[len(cell)/2])
		}
	}
	printTable("MB/s (against copy)", sizes, table, true, func(r, copying result) string {
		if r.rate == 0 {
			return "-"
		}
		return fmt.Sprintf("%.1f (%.2f)", r.rate, r.rate/copying.rate)
	})
	printTable("bytes copied, registrations", sizes, table, false, func(r, _ result) string {
		return fmt.Sprintf("%.0f, %.2g", r.copied, r.registrations)
	})
	return nil
}

func printTable(title string, sizes []int, table [][]result, others bool, format func(r, copying result) string) {
	line := func(first string, cell func(i int) string) {
		fmt.Print("| ", first, " |")
		for i, c := range columns {
			if others || c.program == "" {
				fmt.Print(" ", cell(i), " |")
			}
		}
		fmt.Println()
	}
	fmt.Println()
	line(title, func(i int) string { return columns[i].name })
	line("--:", func(int) string { return "--:" })
	for row, size := range sizes {
		name := fmt.Sprint(size>>10, " KiB")
		if size%(1<<20) == 0 {
			name = fmt.Sprint(size>>20, " MiB")
		}
		line(name, func(i int) string { return format(table[row][i], table[row][0]) })
	}
}
