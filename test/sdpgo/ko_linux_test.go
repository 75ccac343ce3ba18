package sdpgo

import (
	"archive/tar"
	"compress/gzip"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const koPackage = "github.com/google/ko@v0.19.1"

// serveEmptyImage starts a registry whose every image has no files, and returns its address.
func serveEmptyImage(t *testing.T) string {
	const manifestType = "application/vnd.oci.image.manifest.v1+json"
	config := fmt.Sprintf(`{"architecture":%q,"os":"linux","rootfs":{"type":"layers","diff_ids":[]},"config":{}}`, runtime.GOARCH)
	mux := http.NewServeMux()
	mux.HandleFunc("GET /v2/{$}", func(http.ResponseWriter, *http.Request) {})
	mux.HandleFunc("GET /v2/empty/blobs/", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, config) })
	mux.HandleFunc("GET /v2/empty/manifests/", func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", manifestType)
		fmt.Fprintf(w, `{"schemaVersion":2,"mediaType":%q,"layers":[],
			"config":{"mediaType":"application/vnd.oci.image.config.v1+json","size":%d,"digest":"sha256:%x"}}`,
			manifestType, len(config), sha256.Sum256([]byte(config)))
	})
	registry := httptest.NewServer(mux)
	t.Cleanup(registry.Close)
	return registry.Listener.Addr().String()
}

// extract copies one file out of the layers of an image.
func extract(t *testing.T, layout, name, to string) {
	blobs, err := filepath.Glob(filepath.Join(layout, "blobs/sha256/*"))
	require.NoError(t, err)
	for _, blob := range blobs {
		layer, err := gzip.NewReader(strings.NewReader(string(read(t, blob))))
		if err != nil {
			continue // a manifest
		}
		for files := tar.NewReader(layer); ; {
			header, err := files.Next()
			if errors.Is(err, io.EOF) {
				break
			}
			require.NoError(t, err)
			if strings.TrimPrefix(header.Name, "/") == name {
				content, err := io.ReadAll(files)
				require.NoError(t, err)
				require.NoError(t, os.WriteFile(to, content, 0o777))
				return
			}
		}
	}
	t.Fatalf("the image has no %s", name)
}

func TestKo(t *testing.T) {
	needSlowTests(t)
	out := folderOf(t, probeModule(t, nil))
	run(t, "/", []string{"GOBIN=" + out}, "go", "install", koPackage)
	registry := serveEmptyImage(t)
	env := []string{
		"KO_GO_PATH=" + sdpgo(t), "KO_DEFAULTBASEIMAGE=" + registry + "/empty", "KO_DOCKER_REPO=" + registry,
		"DOCKER_CONFIG=" + out, "GOPROXY=off",
	}
	run(t, out, env, filepath.Join(out, "ko"), "build", ".", "--platform=linux/"+runtime.GOARCH,
		"--push=false", "--oci-layout-path=image", "--sbom-dir=sbom")

	program := filepath.Join(out, "probe")
	extract(t, filepath.Join(out, "image"), "ko-app/probe", program)
	dynamic, _ := linking(t, program)
	assert.False(t, dynamic, "the image has no C library")
	dialing(program).requireFast(t)

	bills, err := filepath.Glob(filepath.Join(out, "sbom/*"))
	require.NoError(t, err)
	require.Len(t, bills, 1)
	for _, name := range []string{module, "golang.org/x/sys"} {
		assert.Contains(t, string(read(t, bills[0])), "pkg:golang/"+name+"@")
	}
}
