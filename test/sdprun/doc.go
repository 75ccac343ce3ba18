// Package sdprun tests programs under cmd/sdprun: Redis, nginx, PostgreSQL, and Python for
// the calls that those do not make. The tests need root and SDPNET_TEST_SDPRUN=1, and
// each runs in a network namespace that has only loopback.
package sdprun
