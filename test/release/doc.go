// Package release tests the working tree's sdpcat against that of the released commit,
// each as client and as server.
//
// It builds both with scripts/released, which needs the repository's history.
// SDPNET_TEST_SDPCATS names a folder where that has been done already.
package release
