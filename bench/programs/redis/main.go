// Redis serves SET and GETSET in Redis's protocol, with package redcon. It knows
// nothing of sdpnet.
//
//	redis ADDRESS
package main

import (
	"bytes"
	"log"
	"os"
	"strings"
	"sync"

	"github.com/tidwall/redcon"
)

func main() {
	var values sync.Map
	log.Fatal(redcon.ListenAndServe(os.Args[1], func(c redcon.Conn, command redcon.Command) {
		name := strings.ToLower(string(command.Args[0]))
		if name != "set" && name != "getset" || len(command.Args) != 3 {
			c.WriteError("ERR unknown command")
			return
		}
		switch old, found := values.Swap(string(command.Args[1]), bytes.Clone(command.Args[2])); {
		case name == "set":
			c.WriteString("OK")
		case found:
			c.WriteBulk(old.([]byte))
		default:
			c.WriteNull()
		}
	}, nil, nil))
}
