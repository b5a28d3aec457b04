package rpc

import (
	"testing"
	"unsafe"
)

// A 64-bit atomic operation panics on a 32-bit system unless its word is aligned.
// Only there can this test fail.
func TestAtomicsAreAligned(t *testing.T) {
	var (
		client Client
		server Server
		cs     clientSession
		ss     serverSession
	)
	for name, offset := range map[string]uintptr{
		"Client.stats":          unsafe.Offsetof(client.stats),
		"Server.stats":          unsafe.Offsetof(server.stats),
		"counters.calls":        unsafe.Offsetof(client.stats.calls),
		"counters.fallbacks":    unsafe.Offsetof(client.stats.fallbacks),
		"clientSession.session": unsafe.Offsetof(cs.session),
		"serverSession.session": unsafe.Offsetof(ss.session),
		"serverSession.inline":  unsafe.Offsetof(ss.inline),
		"serverSession.inlined": unsafe.Offsetof(ss.inlined),
		"serverSession.seen":    unsafe.Offsetof(ss.seen),
		"session.progress":      unsafe.Offsetof(cs.progress),
		"session.delivered":     unsafe.Offsetof(cs.delivered),
		"handler.lastReply":     unsafe.Offsetof(handler{}.lastReply),
		"session.out":           unsafe.Offsetof(cs.out),
		"writer.queued":         unsafe.Offsetof(cs.out.queued),
		"writer.written":        unsafe.Offsetof(cs.out.written),
	} {
		if offset%8 != 0 {
			t.Errorf("%s is at offset %d", name, offset)
		}
	}
}
