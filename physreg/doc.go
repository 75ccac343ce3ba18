// Package physreg manages the memory that an RDMA device may touch.
//
// User space cannot have the kernel's key to all of physical memory. The
// nearest thing is an [Arena]: a mapping that is registered once, under one
// broad lkey, and from which every buffer of the copying path is carved. That
// key allows local access only, so no peer can read or write an arena.
//
// For zero copy, a caller's buffer becomes a [Region] for one transfer. A peer
// reaches it through a [Window] on exactly those bytes, or on a device without
// windows through a key of the region's own. Registrations are cached only for a
// [Buffer], whose pages cannot change behind our back.
//
// Registered memory is pinned, and counts against RLIMIT_MEMLOCK. [Totals]
// reports what the process holds, and [Limit] what it may.
//
// The package serves sdpnet's RDMA link. Programs need only package sdpnet.
package physreg
