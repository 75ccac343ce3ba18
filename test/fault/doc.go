// Package fault holds tests between real processes on one host: processes that
// are killed or stopped, that run short of something, that belong to another
// user, hand their socket on, or live behind a firewall or in other namespaces,
// and what they hold when at rest.
//
// The soak runs for a few seconds. SDPNET_TEST_SOAK=10m gives the long form:
//
//	SDPNET_TEST_SOAK=10m go test -tags sdpnet_moves -run 'TestSoak/anchored-shm' -timeout 15m -v ./test/fault
//
// These measure the cost at rest, that of 100,000 idle anchored connections, and
// the speed between containers:
//
//	go test -run '^$' -bench AtRest -benchtime 1x ./test/fault
//	go test -run '^$' -bench IdleAnchored -benchtime 1x ./test/fault
//	go test -run '^$' -bench Bridge -benchtime 1x ./test/fault
package fault
