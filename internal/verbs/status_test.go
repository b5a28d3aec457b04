package verbs

import "testing"

// Soft-RoCE answers a READ with "receiver not ready" when its interface refuses the data.
func TestOnlyASendCanLackAReceive(t *testing.T) {
	if !RNRRetryExceeded.PeerFault(OpSend) || RNRRetryExceeded.PeerFault(OpRead) {
		t.Error("the peer must be blamed for a SEND, and not for a READ")
	}
}
