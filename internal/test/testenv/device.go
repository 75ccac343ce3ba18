package testenv

import "testing"

// NeedFeature skips the test if the RDMA device lacks a feature. scripts/test-rxe
// excuses that on a machine's own device, but not in its guests.
func NeedFeature(t testing.TB, feature string, has bool) {
	t.Helper()
	if !has {
		t.Skipf("the device lacks %s", feature)
	}
}
