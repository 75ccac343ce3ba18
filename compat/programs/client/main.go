// Client drives etcd, NATS or a Redis server with their own client libraries.
// Like them, it knows nothing of sdpnet.
//
//	client etcd|nats|redis ADDRESS...
package main

import (
	"log"
	"os"

	"github.com/sdpnet/sdpnet/compat/programs/internal/work"
)

var clients = map[string]func(addresses []string) (map[string]work.Operation, error){
	"etcd":  etcdClient,
	"nats":  natsClient,
	"redis": redisClient,
}

func main() {
	if len(os.Args) < 3 || clients[os.Args[1]] == nil {
		log.Fatal("usage: client etcd|nats|redis ADDRESS...")
	}
	operations, err := clients[os.Args[1]](os.Args[2:])
	if err == nil {
		err = work.Serve(operations)
	}
	if err != nil {
		log.Fatal(err)
	}
}
