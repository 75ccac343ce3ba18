//go:build !race

package sdp

func raceRelease() {}
func raceAcquire() {}
