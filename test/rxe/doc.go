// Package rxe tests sdpnet between two QEMU guests that have Soft-RoCE devices.
//
// The tests run on this machine, and have the guests run shell commands. Both
// guests are booted once and shared, so a test undoes what it changes, and none
// is parallel. After a failure they are booted anew. The tests run
// only under scripts/test-rxe, which sets SDPNET_TEST_GUESTS=1.
package rxe
