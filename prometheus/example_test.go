package sluiceprom_test

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	sluiceprom "github.com/sluice-rdma/sluice/prometheus"
)

func ExampleNewCollector() {
	registry := prometheus.NewRegistry()
	registry.MustRegister(sluiceprom.NewCollector())
	// A service would pass this to http.Handle("/metrics", ...).
	handler := promhttp.HandlerFor(registry, promhttp.HandlerOpts{})

	scrape := httptest.NewRecorder()
	handler.ServeHTTP(scrape, httptest.NewRequest(http.MethodGet, "/metrics", nil))
	for line := range strings.Lines(scrape.Body.String()) {
		if series, _, _ := strings.Cut(line, " "); strings.HasPrefix(series, "sluice_connections_open{") {
			fmt.Println(series)
		}
	}
	// Output:
	// sluice_connections_open{transport="rdma"}
	// sluice_connections_open{transport="shm"}
	// sluice_connections_open{transport="tcp"}
}
