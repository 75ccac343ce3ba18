package main

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestPick(t *testing.T) {
	dir := t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(dir, "a_test.go"), []byte(`package a
var networks = []string{"shm", "rdma"}
func each(t T)          { testenv.Transports(t, nil) }
func TestMain(m M)      { m.Run("rdma") }
func TestRDMAOnly(t T)  {}
func TestByHelper(t T)  { each(t) }
func TestByTable(t T)   { for _, n := range networks { t.Run(n, nil) } }
func TestNoSubtest(t T) { dial("rdma") }
func TestOther(t T)     { t.Run("shm", nil) }
`), 0o600))
	pattern, err := pick(dir)
	require.NoError(t, err)
	require.Equal(t, "^(TestRDMAOnly)$|^(TestByHelper|TestByTable)$/(rdma|RDMA)", pattern)
}
