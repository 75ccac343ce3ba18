package main

import (
	"context"
	"fmt"

	etcd "go.etcd.io/etcd/client/v3"
)

// etcdCluster has a client for each member.
type etcdCluster []*etcd.Client

func etcdClient(addresses []string) (etcdCluster, error) {
	var cluster etcdCluster
	for _, address := range addresses {
		member, err := etcd.New(etcd.Config{Endpoints: []string{address}})
		if err != nil {
			return nil, err
		}
		cluster = append(cluster, member)
	}
	return cluster, nil
}

// members returns a function that gives the members in turn, so that it does not
// matter which of them leads.
func (c etcdCluster) members(first int) func() *etcd.Client {
	return func() *etcd.Client {
		first++
		return c[first%len(c)]
	}
}

func (c etcdCluster) put(ctx context.Context, caller int, value []byte) (func() error, error) {
	key, next, revision := fmt.Sprint("put/", caller), c.members(caller), int64(0)
	return func() error {
		answer, err := next().Put(ctx, key, string(value))
		if err != nil {
			return err
		}
		if answer.Header.Revision <= revision {
			return fmt.Errorf("revision %d follows %d", answer.Header.Revision, revision)
		}
		revision = answer.Header.Revision
		return nil
	}, nil
}

func (c etcdCluster) get(ctx context.Context, caller int, value []byte) (func() error, error) {
	key, next, stored := fmt.Sprint("get/", caller), c.members(caller), string(value)
	_, err := next().Put(ctx, key, stored)
	return func() error {
		answer, err := next().Get(ctx, key)
		if err != nil {
			return err
		}
		if len(answer.Kvs) != 1 {
			return fmt.Errorf("%s has %d values", key, len(answer.Kvs))
		}
		return expect(answer.Kvs[0].Value, []byte(stored))
	}, err
}

// replicate puts a value through one member, and sees it arrive at all of them.
func (c etcdCluster) replicate(ctx context.Context, caller int, value []byte) (func() error, error) {
	key, next := fmt.Sprint("replicate/", caller), c.members(caller)
	now, err := next().Get(ctx, key)
	if err != nil {
		return nil, err
	}
	var watches []etcd.WatchChan
	for _, member := range c {
		watches = append(watches, member.Watch(ctx, key, etcd.WithRev(now.Header.Revision+1)))
	}
	return func() error {
		if _, err := next().Put(ctx, key, string(value)); err != nil {
			return err
		}
		for _, watch := range watches {
			news := <-watch
			if len(news.Events) != 1 {
				return fmt.Errorf("a watch gave %d events for one change: %w", len(news.Events), news.Err())
			}
			if err := expect(news.Events[0].Kv.Value, value); err != nil {
				return err
			}
		}
		return nil
	}, nil
}
