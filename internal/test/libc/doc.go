// Package libc makes TCP connections whose calls pass the C library, where sdprun's shim
// sees them. It is built with the tag shimmed.
package libc
