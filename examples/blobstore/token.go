package main

import (
	"context"
	"crypto/sha256"
	"crypto/subtle"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"

	"github.com/sluice-rdma/sluice/rpc"
)

const (
	tokenKey     = "token" // in a client's credentials
	maxTokenSize = 4096
)

// readToken never returns an empty token, which would turn authentication off.
func readToken(name string) (string, error) {
	f, err := os.Open(name)
	if err != nil {
		return "", err
	}
	defer f.Close()
	b, err := io.ReadAll(io.LimitReader(f, maxTokenSize+1))
	if err != nil {
		return "", err
	}
	token := strings.TrimSpace(string(b))
	if token == "" || len(b) > maxTokenSize {
		return "", fmt.Errorf("the file must hold a secret of 1 to %d bytes", maxTokenSize)
	}
	return token, nil
}

// requireToken compares hashes, so that the time it takes tells nothing of the token or its length.
func requireToken(token string) func(context.Context, *rpc.Peer) (context.Context, error) {
	want := sha256.Sum256([]byte(token))
	return func(ctx context.Context, client *rpc.Peer) (context.Context, error) {
		got := sha256.Sum256([]byte(client.Credentials[tokenKey]))
		if subtle.ConstantTimeCompare(got[:], want[:]) != 1 {
			return nil, errors.New("the token is missing or wrong; give -token-file the same secret as the server's")
		}
		return ctx, nil
	}
}
