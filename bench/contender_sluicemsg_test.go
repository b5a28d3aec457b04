package main

import (
	"os"
	"strings"
	"testing"

	"github.com/sluice-rdma/sluice/cm"
)

func TestMessageRows(t *testing.T) {
	fabric, names, single, batch := fabricSHM, "^(rtt-64|write-64|sizes-(rtt|write)-1048576)$", 4, 2
	if os.Getenv("RDMA_ADDR") != "" {
		fabric, names, single, batch = fabricRDMA, "^(rtt-64|write-64)$", 2, 1
	}
	out, err := bench(t, append(smokeArgs(), "-contenders", "sluice-msg", "-workloads", names)...)
	if err != nil {
		t.Fatal(err)
	}
	wantRows(t, out, map[string]int{"sluice-msg-" + fabric: single, "sluice-msg-batch-" + fabric: batch})
}

func TestMessageVerifyNoticesWrongAnswers(t *testing.T) {
	if os.Getenv("RDMA_ADDR") != "" {
		t.Skip("it does not depend on the fabric")
	}
	for _, k := range []kind{kindRoundTrip, kindWrite} {
		l, err := cm.Listen(t.Context(), fabricSHM, "127.0.0.1:0", nil)
		if err != nil {
			t.Fatal(err)
		}
		defer l.Close()
		c, err := messageProgram(fabricSHM, 1).connect(t.Context(), &workload{kind: k, size: 64}, l.Addr().String())
		if err != nil {
			t.Fatal(err)
		}
		defer c.Close()
		q, err := l.Accept(t.Context())
		if err != nil {
			t.Fatal(err)
		}
		defer q.Close()
		if err := q.Send(t.Context(), []byte("wrong")); err != nil {
			t.Fatal(err)
		}
		if err := c.verify(); err == nil || !strings.Contains(err.Error(), "differs") {
			t.Errorf("%s: got %v, want a mismatch", k, err)
		}
	}
}
