// Compare measures sdpnet on one host against its baselines, and prints medians
// and ratios beside the project's targets. Run it through scripts/compare; -h
// lists the flags.
//
// Every measurement has a new server and a new client process, both copies of
// this program. The library is used as a program would use it, through Listen
// and Dial on the network "tcp" with no options. A warm-up lasts until the
// streams have moved to shared memory, and InfoOf then says which path the
// measured bytes took. Any other path fails the measurement, except in the rows
// where staying on TCP is a fair choice: there its share is reported.
//
// The contenders of a row take turns in each round, and a ratio is the median
// of the rounds' ratios, because the speed of a machine drifts. A hypervisor
// may also move the cores nearer together or further apart. So the round trip of
// a cache line is timed before and after each measurement, and if the readings
// fall into two states, the ratios are also given for each.
//
// The baselines:
//
//   - tcp and unix are package net, running the same code. Where a client dials
//     in a loop, the server answers its close with a reset, for every contender,
//     so that no port is left in TIME_WAIT.
//   - ucx is ucx_perftest's stream_lat and stream_bw over shared memory, with
//     each end bound to a core. The latency that it prints is half a round trip,
//     and is doubled here. Its receiver takes one message at a time, where ours
//     offers 64 KiB to each Read. Its server listens on every address while a
//     measurement starts.
//   - hw is one cache line passed back and forth, or a ring that each message
//     is copied into and out of, with both sides spinning.
//   - none is client and server in one process, over a buffer with a lock: what
//     a server could reach if the transport cost nothing.
//
// The rows under a CPU quota or a memory limit make a cgroup (version 1 or 2)
// and remove it. What a machine cannot measure is reported as such. The exit
// status is 1 if a measurement failed; a missed target does not change it.
package main
