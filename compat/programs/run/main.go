//go:build linux

// Run gives unchanged programs real work, and checks or measures them.
// scripts/programs builds them and calls it.
package main

import (
	"flag"
	"fmt"
	"log"
	"regexp"
	"time"
)

var (
	bin      = flag.String("bin", "", "the folder whose subfolders go and sdpgo hold the two builds")
	only     = flag.String("only", "", "only the programs that match this `pattern`")
	compare  = flag.Bool("compare", false, "measure both builds, instead of checking one")
	guest    = flag.Int("guest", 0, "which of scripts/rxe-vm's two guests this is")
	rounds   = flag.Int("rounds", 5, "rounds of a measurement")
	duration = flag.Duration("duration", 500*time.Millisecond, "the length of a round")
)

func main() {
	log.SetFlags(0)
	flag.Parse()
	chosen, err := regexp.Compile(*only)
	if err != nil {
		log.Fatal(err)
	}
	do := check
	if *compare {
		do = measure
		fmt.Println("| Work | Rate, baseline | Rate, sdpgo | Gain | CPU for each, baseline | CPU for each, sdpgo | Gain |\n|---|--:|--:|--:|--:|--:|--:|")
	}
	for _, p := range programs {
		if !chosen.MatchString(p.name) {
			continue
		}
		if err := do(p); err != nil {
			log.Fatalf("%s: %v", p.name, err)
		}
	}
}
