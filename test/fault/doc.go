// Package fault holds tests between real processes on one host: processes that
// are killed or stopped, that run short of something, that belong to another
// user or live in other namespaces, and what they hold when at rest.
//
// The soak runs for a few seconds. SDPNET_TEST_SOAK=10m gives the long form:
//
//	SDPNET_TEST_SOAK=10m go test -run 'TestSoak/shm' -timeout 15m -v ./test/fault
//
// The cost at rest is measured by:
//
//	go test -run '^$' -bench AtRest -benchtime 1x ./test/fault
package fault
