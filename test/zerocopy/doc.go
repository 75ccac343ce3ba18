// Package zerocopy holds the tests of zero copy that need an RDMA device. Each
// runs with memory windows and with their fallback. scripts/test-rxe runs them on
// Soft-RoCE.
package zerocopy
