package mempool_test

import (
	"fmt"
	"log"

	"github.com/sluice-rdma/sluice/mempool"
)

func Example() {
	b, err := mempool.Get(10_000)
	if err != nil {
		log.Fatal(err)
	}
	n := copy(b.Bytes(), "one block")
	fmt.Printf("%s in %d bytes\n", b.Bytes()[:n], len(b.Bytes()))

	fmt.Println(b.Release())
	fmt.Println(b.Release())
	// Output:
	// one block in 16384 bytes
	// <nil>
	// mempool: the buffer was released already
}
