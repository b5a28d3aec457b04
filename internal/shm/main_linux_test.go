package shm_test

import (
	"testing"

	"github.com/sluice-rdma/sluice/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }
