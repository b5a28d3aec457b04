package main

import (
	"encoding/json"
	"io/fs"
	"net/url"
	"strings"
	"unicode"

	"github.com/sluice-rdma/sluice/rpc"
)

// A put is create, a write for each chunk, and commit. A get is open, a read for
// each chunk, and close.
var (
	methodCreate = method{Name: "create"} // Key; answers Transfer
	methodCommit = method{Name: "commit"} // Transfer, Size
	methodOpen   = method{Name: "open"}   // Key; answers Transfer and Size
	methodClose  = method{Name: "close"}  // Transfer
	methodList   = method{Name: "list"}   // Prefix, After; answers Entries and More
	methodDelete = method{Name: "delete"} // Key

	// The client sends one query, with Prefix. The server sends an empty change when
	// the watch has begun, and then the changes.
	methodWatch = rpc.Method[query, change]{Name: "watch"}
)

type method = rpc.Method[query, answer]

// These are in the buffer form, with the query as the header.
const (
	methodWrite = "write" // Transfer, Offset
	methodRead  = "read"  // Transfer, Offset, Size
)

// detailNoTransfer is the Details of the error for a transfer that the server does not know.
const detailNoTransfer = "no-transfer"

// chunkSize divides objects. No write or read crosses a multiple of it.
const chunkSize = 1 << 20

type query struct {
	Key, Prefix, After string `json:",omitempty"`
	Transfer           string `json:",omitempty"`
	Offset, Size       int64  `json:",omitempty"`
}

type answer struct {
	Transfer string  `json:",omitempty"`
	Size     int64   `json:",omitempty"`
	Entries  []entry `json:",omitempty"`
	More     bool    `json:",omitempty"`
}

type entry struct {
	Key  string
	Size int64
}

type change struct {
	Key     string `json:",omitempty"`
	Size    int64  `json:",omitempty"`
	Deleted bool   `json:",omitempty"`
}

func (q query) encode() []byte {
	b, _ := json.Marshal(q) // strings and integers cannot fail
	return b
}

func decodeQuery(b []byte) (q query, err error) {
	if err := json.Unmarshal(b, &q); err != nil {
		return q, rpc.Errorf(rpc.InvalidArgument, "not a blobstore query: %v", err)
	}
	return q, nil
}

// maxFileName is the limit of the common file systems.
const maxFileName = 255

// fileName escapes key into one path element, so that "a" and "a/b" can both exist.
func fileName(key string) (string, error) {
	if key == "." || !fs.ValidPath(key) || strings.ContainsFunc(key, unicode.IsControl) {
		return "", rpc.Errorf(rpc.InvalidArgument, `invalid key: use printable UTF-8, with no empty, "." or ".." part between slashes`)
	}
	name := url.QueryEscape(key)
	if len(name) > maxFileName {
		return "", rpc.Errorf(rpc.InvalidArgument, "invalid key: it takes %d bytes when URL-escaped, and the limit is %d", len(name), maxFileName)
	}
	return name, nil
}
