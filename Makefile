MODULES := . bench examples prometheus
PACKAGES := $(MODULES:%=./%/...)
PACKAGES := $(PACKAGES:././%=./%)

# These narrow a run: make test-rdma PKG=./conn RUN=Deadline FABRICS=rxe
PKG ?= $(PACKAGES)
RUN ?=
FABRICS ?= rxe siw
# Flags for the benchmark: make bench ARGS='-workloads rtt -rounds 9'
ARGS ?=
export RUN FABRICS

LINT_VERSION := 2.12.2
GOBIN_DIR = $(or $(shell go env GOBIN),$(firstword $(subst :, ,$(shell go env GOPATH)))/bin)
LINT = $(GOBIN_DIR)/golangci-lint

.PHONY: test test-rdma test-cross lint lint-tool bench bench-rdma

# The race detector allocates, so tests that count allocations run without it.
test:
	go test -race -run "$$RUN" $(PKG)
	go test -run Alloc $(PKG)

test-rdma:
	lab/test-rdma $(PKG)

test-cross:
	lab/test-cross

lint: lint-tool
	@files=$$(gofmt -l .) && test -z "$$files" || { echo "run gofmt -w on:" $$files; exit 1; }
	go vet -tags cross $(PACKAGES)
	@status=0; for m in $(MODULES); do \
		echo "golangci-lint: $$m"; \
		(cd $$m && "$(LINT)" run --allow-serial-runners ./...) || status=1; \
	done; exit $$status

lint-tool:
	@test "$$("$(LINT)" version --short 2>/dev/null)" = $(LINT_VERSION) || \
		go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v$(LINT_VERSION)

bench:
	go run ./bench $(ARGS)

bench-rdma:
	go build -o build/bench ./bench
	VM_FABRIC=rxe VM_TIMEOUT=$${VM_TIMEOUT:-1800} lab/rdma-vm build/bench -fabric rdma $(ARGS)
