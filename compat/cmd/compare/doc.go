// Compare measures sdpnet's shared-memory transport against its baselines, and
// prints medians and ratios beside the project's targets. Run it through
// scripts/compare; -h lists the flags.
//
// Every measurement has a new server and a new client process, both copies of
// this program. The library is used as a program would use it, through Listen
// and Dial on the network "tcp" with no options, and a connection that falls
// back to TCP fails the measurement. The contenders of a row take turns in
// each round, and a ratio is the median of the rounds' ratios, because the
// speed of a machine drifts.
//
// The baselines:
//
//   - tcp and unix are package net, running the same code. Where it dials in a
//     loop, the TCP server answers the client's close with a reset so that no
//     port is left in TIME_WAIT.
//   - ucx is ucx_perftest's stream_lat and stream_bw over shared memory. The
//     latency that it prints is half a round trip, and is doubled here. Its
//     receiver takes one message at a time, where ours offers 64 KiB to each
//     Read. Its server listens on every address while a measurement starts.
//   - hw is one cache line passed back and forth, or a ring that each message
//     is copied into and out of, with both sides spinning.
//
// The rows under a CPU quota make a cgroup (version 1 or 2) and remove it.
// What a machine cannot measure is reported as such. The exit status is 1 if a
// measurement failed; a missed target does not change it.
package main
