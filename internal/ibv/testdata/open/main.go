// This program says whether its build has RDMA.
package main

import (
	"fmt"

	"github.com/sluice-rdma/sluice/internal/ibv"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

func main() {
	_, err := ibv.Open(verbs.Options{})
	fmt.Print(err)
}
