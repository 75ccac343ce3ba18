package main

import (
	"context"
	"time"

	"github.com/nats-io/nats.go"
)

func natsClient(address string) (operation, error) {
	connect := func() (*nats.Conn, error) {
		return nats.Connect(address, nats.NoReconnect(), nats.Timeout(time.Minute))
	}
	service, err := connect()
	if err != nil {
		return nil, err
	}
	// A failed answer shows as a request that times out.
	if _, err := service.Subscribe("echo", func(m *nats.Msg) { _ = m.Respond(m.Data) }); err != nil {
		return nil, err
	}
	if err := service.FlushTimeout(time.Minute); err != nil {
		return nil, err
	}
	callers, err := connect()
	request := func(ctx context.Context, _ int, value []byte) (func() error, error) {
		return func() error {
			answer, err := callers.RequestWithContext(ctx, "echo", value)
			if err != nil {
				return err
			}
			return expect(answer.Data, value)
		}, nil
	}
	return request, err
}
