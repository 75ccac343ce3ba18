// Package parity holds tests that compare sdpnet with TCP through the public
// API alone. Each runs on shared memory, on RDMA and on package net's own TCP,
// where it shows that the test itself is right.
//
// The oracle runs seeded random scripts on TCP and on each transport, and
// compares the results. SDPNET_TEST_LONG=1 runs many more scripts, and
// SDPNET_TEST_SEED replays one. A second oracle tries each system call that takes
// the descriptor. Streams change their paths at random under -tags sdpnet_moves.
package parity
