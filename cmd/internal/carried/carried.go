// Package carried is the source that sdpgo and sdprun compile. They carry all of it, so
// that they build wherever go does.
package carried

import (
	"archive/zip"
	"embed"
	"io/fs"
	"strings"
	_ "unsafe" // for go:linkname

	_ "github.com/sdpnet/sdpnet" // which embeds its source
)

//go:linkname source github.com/sdpnet/sdpnet.source
var source embed.FS

//go:generate go test -run TestDependencies -update
//go:embed dependencies.zip
var dependencies string

// Library returns the module's packages below its root, but for the commands.
func Library() fs.FS { return source }

// Dependencies returns the Linux files of the packages that the library takes from other
// modules, under their import paths, with their licences. Its modules.txt names those
// modules as a program's build info does. A test compares it with go.mod.
func Dependencies() (fs.FS, error) {
	return zip.NewReader(strings.NewReader(dependencies), int64(len(dependencies)))
}
