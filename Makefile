MODULES := . bench examples prometheus
PACKAGES := $(MODULES:%=./%/...)
PACKAGES := $(PACKAGES:././%=./%)

# These narrow a run: make test-rdma PKG=./conn RUN=Deadline FABRICS=rxe
PKG ?= $(PACKAGES)
RUN ?=
FABRICS ?= rxe siw
# Flags for the benchmark: make bench ARGS='-workloads rtt -rounds 9'
ARGS ?=
# How long to soak, and how long to run each fuzz target.
SOAK ?= 20m
FUZZ ?= 30s
export RUN FABRICS

LINT_VERSION := 2.12.2
GOBIN_DIR = $(or $(shell go env GOBIN),$(firstword $(subst :, ,$(shell go env GOPATH)))/bin)
# Set LINT to use a copy of that version that is installed already.
LINT ?= $(GOBIN_DIR)/golangci-lint

.PHONY: test test-devices fuzz soak soak-rdma test-rdma test-cross lint lint-tool bench bench-rdma

# The race detector allocates, so tests that count allocations run without it.
test:
	go test -race -run "$$RUN" $(PKG)
	go test -run Alloc ./conn ./mempool ./rpc

# The conn and rpc suites on shm, behind a model of each family of cards. A model
# allocates, and has a READ depth of its own.
DEVICES ?= mlx5 irdma bnxt_re erdma cxgb4
test-devices:
	go test -c -o build/ ./conn ./rpc
	printf '%s\n' $(foreach d,$(DEVICES),$(d) conn $(d) rpc) | xargs -n 2 -P 10 sh -c \
		'cd $$1 && SLUICE_TEST_DEVICE=$$0 ../build/$$1.test -test.short -test.skip "Alloc|DepthIsNever" -test.run "$$RUN" && echo "ok   $$0 $$1" || { echo "FAIL $$0 $$1"; exit 1; }'

fuzz:
	grep -ro --include='*_test.go' '^func Fuzz\w*' . | sed 's|/[^/]*:func | |' | \
		xargs -n 2 sh -c 'go test -run None -fuzz "^$$1$$" -fuzztime $(FUZZ) -fuzzminimizetime 1s $$0 || exit 255'

soak:
	go test -v -count=1 -timeout 0 ./lab/soak -soak $(SOAK)

soak-rdma:
	go test -c -o build/ ./lab/soak
	VM_TIMEOUT=86400 lab/rdma-vm build/soak.test -test.v -soak $(SOAK)

test-rdma:
	lab/test-rdma $(PKG)

test-cross:
	lab/test-cross

lint: $(if $(filter file,$(origin LINT)),lint-tool)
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
