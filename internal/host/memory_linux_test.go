package host

import (
	"math"
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/require"
)

func TestCgroupMemory(t *testing.T) {
	for name, c := range map[string]struct {
		files map[string]string
		want  int64
	}{
		"an ancestor's limit": {map[string]string{
			"proc/self/cgroup":             "0::/a/b\n",
			"sys/fs/cgroup/a/b/memory.max": "max\n",
			"sys/fs/cgroup/a/memory.max":   "2000\n",
			"sys/fs/cgroup/a/memory.high":  "1000\n",
		}, 1000},
		"a container on version 1": {map[string]string{
			"proc/self/cgroup":                           "5:cpu:/x\n4:blkio,memory:/docker/1\n0::/\n",
			"sys/fs/cgroup/memory/memory.limit_in_bytes": "3000\n",
		}, 3000},
		"no limit": {map[string]string{"proc/self/cgroup": "0::/../..\n"}, math.MaxInt64},
	} {
		root := fstest.MapFS{}
		for file, text := range c.files {
			root[file] = &fstest.MapFile{Data: []byte(text)}
		}
		got, err := cgroupMemory(root)
		require.NoError(t, err, name)
		require.Equal(t, c.want, got, name)
	}
}
