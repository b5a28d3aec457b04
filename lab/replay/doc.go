// Package replay measures what a tied connection pays for keeping its bytes for replay, on a
// host with no RDMA device. Shared memory stands in for a card, with both ends in one process.
//
//	go test ./lab/replay -bench . -count 10 | benchstat -col /network -
package replay
