// Package compat holds the tests that run gRPC and fasthttp, unchanged, on each
// transport. It is a module of its own so that users of sdpnet depend on neither.
package compat
