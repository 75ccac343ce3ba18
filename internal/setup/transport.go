package setup

// Transport is what carries a stream's bytes. Its values are those of
// sdpnet.Transport.
type Transport uint8

// The transports.
const (
	TCP Transport = iota
	SHM
	RDMA

	// Transports is how many there are.
	Transports
)

// String returns "tcp", "shm" or "rdma".
func (t Transport) String() string { return [...]string{"tcp", "shm", "rdma"}[t] }
