package sdpnet

import (
	"embed"
	_ "unsafe" // for go:linkname
)

// source is for sdpgo and sdprun, which compile the library where there may be
// no module cache and no network. Only a package in this folder can embed these
// folders, and the link name keeps them out of its API. No other program refers to
// them, so the linker leaves them out.
//
//go:embed bufpool cm internal physreg sdp
//go:linkname source
var source embed.FS //nolint:unused // cmd/internal/carried links to it
