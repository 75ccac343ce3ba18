package main

import (
	"context"
	"fmt"
	"time"

	"github.com/redis/go-redis/v9"
)

func redisClient(address string, callers int) operation {
	client := redis.NewClient(&redis.Options{Addr: address, PoolSize: callers, MaxRetries: -1, DialTimeout: time.Minute, ReadTimeout: time.Minute})
	return func(ctx context.Context, caller int, value []byte) (func() error, error) {
		key, stored := fmt.Sprint("key", caller), append([]byte(nil), value...)
		return func() error {
			old, err := client.GetSet(ctx, key, value).Bytes()
			if err == nil {
				err = expect(old, stored)
			}
			copy(stored, value)
			return err
		}, client.Set(ctx, key, stored, 0).Err()
	}
}
