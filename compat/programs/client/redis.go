package main

import (
	"context"
	"fmt"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/sdpnet/sdpnet/compat/programs/internal/work"
)

func redisClient(addresses []string) (map[string]work.Operation, error) {
	client := redis.NewClient(&redis.Options{Addr: addresses[0], MaxRetries: -1, DialTimeout: time.Minute, ReadTimeout: time.Minute})
	getSet := func(ctx context.Context, caller int, value []byte) (func() error, error) {
		key, stored := fmt.Sprint("key", caller), append([]byte(nil), value...)
		return func() error {
			old, err := client.GetSet(ctx, key, value).Bytes()
			if err == nil {
				err = work.Expect(old, stored)
			}
			copy(stored, value)
			return err
		}, client.Set(ctx, key, stored, 0).Err()
	}
	return map[string]work.Operation{"getset": getSet}, nil
}
