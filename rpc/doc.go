// Package rpc makes concurrent calls on one connection: named methods with byte
// payloads, and no code generator. It runs on any net.Conn.
//
// A call has one of two forms, and either form of client can call either form of
// handler. The plain form, [Client.Call] and [Server.HandleFunc], passes ordinary
// slices. The buffer form, [Client.CallBuffers] and [Server.HandleBuffers], is for
// storage: it keeps a small header apart from the body, and moves the body between
// buffers that the two ends choose. A large body is written from the one and read into
// the other. On an RDMA device it goes by READ, which takes a size above
// [Config.ReadThreshold], and a device that confines keys or else [Config.TrustPeers].
package rpc
