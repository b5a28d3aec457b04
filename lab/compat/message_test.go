package compat

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"

	"github.com/sluice-rdma/sluice/cm"
)

func init() {
	roles["messages, refused"] = role{dial: dialMessages, listen: listenForMessages, currentOnly: true}
}

const streamPeer = "the peer exchanges a byte stream, and this end messages"

func dialMessages(p peer) error {
	_, err := cm.Dial(context.Background(), p.network(), p.address, nil)
	return checkRefused(err, streamPeer)
}

type logLines chan string

func (l logLines) Write(p []byte) (int, error) {
	l <- string(p)
	return len(p), nil
}

// listenForMessages wants the reason in its log, and nothing to accept.
func listenForMessages(p peer) error {
	log := make(logLines, 1)
	l, err := cm.Listen(context.Background(), p.network(), p.address, &cm.Config{Logger: slog.New(slog.NewTextHandler(log, nil))})
	if err != nil {
		return err
	}
	p.announce(l.Addr())
	err = checkNoneAccepted(p, l, func() error {
		_, err := l.Accept(context.Background())
		return err
	})
	if line := <-log; !strings.Contains(line, streamPeer) {
		return errors.Join(err, fmt.Errorf("the log has %q, want %q", line, streamPeer))
	}
	return err
}
