version: "2"
run:
  build-tags:
    - sdpnet_moves
    - sdprun
linters:
  default: standard
  enable:
    - errorlint
    - misspell
    - unconvert
  settings:
    errcheck:
      # Teardown paths have nothing to do with these errors.
      exclude-functions:
        - (io.Closer).Close
        - (net.Conn).Close
        - (net.Listener).Close
        - (*net.conn).Close # that of TCPConn and UnixConn
        - (*net.TCPListener).Close
        - (*net.UnixListener).Close
        - (*os.File).Close
        - (*github.com/sdpnet/sdpnet/internal/host.UnixConn).Close
        - (*github.com/sdpnet/sdpnet/internal/host.UnixListener).Close
        - (*github.com/sdpnet/sdpnet.handle).Close
        - (*github.com/sdpnet/sdpnet/cm.UnixListener).Close
        - golang.org/x/sys/unix.Close
        - fmt.Fprint
        - fmt.Fprintf
        - fmt.Fprintln
    unconvert:
      safe: true
formatters:
  enable:
    - gofmt
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
