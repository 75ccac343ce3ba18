// Package sdpgo tests the programs that cmd/sdpgo builds.
//
// With SDPNET_TEST_SDPGO=1 it also tries every way to build, and runs Go's own
// network tests with the hooks, which takes minutes and needs root. With
// SDPNET_TEST_LONG=1 as well, it runs those of grpc-go.
package sdpgo
