MODULES := . bench examples prometheus
PACKAGES := $(MODULES:%=./%/...)
PACKAGES := $(PACKAGES:././%=./%)

# These start first, so that the others fill the time in which they wait.
SLOWEST := ./conn ./rpc ./internal/stream ./bench

# These narrow a run: make test-rdma PKG=./conn RUN=Deadline FABRICS=rxe
PKG ?= $(SLOWEST) $(PACKAGES)
RUN ?=
FABRICS ?= rxe siw
# Flags for the benchmark: make bench ARGS='-workloads rtt -rounds 9'
ARGS ?=
# A revision to benchmark beside the working tree: make bench-rdma AGAINST=3693507
AGAINST ?=
# Where the benchmark finds UCX, or installs it.
UCX ?= build/ucx
# How long to soak, and how long to run each fuzz target.
SOAK ?= 20m
FUZZ ?= 30s
# How many packages, and parallel tests in each, run at once. Many of them only wait.
JOBS ?= $(shell echo $$(($$(getconf _NPROCESSORS_ONLN) + 4)))
export RUN FABRICS

LINT_VERSION := 2.12.2
GOBIN_DIR = $(or $(shell go env GOBIN),$(firstword $(subst :, ,$(shell go env GOPATH)))/bin)
# Set LINT to use a copy of that version that is installed already.
LINT ?= $(GOBIN_DIR)/golangci-lint

.PHONY: test test-race test-plain test-devices test-nethttp fuzz soak soak-rdma test-rdma test-rdma-core test-cross lint lint-tool bench bench-count bench-rdma

test:
	@$(MAKE) --no-print-directory -k -j 2 test-race test-plain

# These compute on one goroutine, so the race detector would only slow them.
SEQUENTIAL := TestAlignedFields|TestAlignedRules|TestCreditRuleInEveryState|TestEveryOrderOfASwitch

# These make namespaces, or become another user. All others run without privilege, as a user's program does.
PRIVILEGED := InAnotherNamespace|TestUnmappedUserIsUnknown|TestOtherUsers|TestAnotherUser|Quota
UNPRIVILEGED := $(CURDIR)/lab/unprivileged

# The tag spares Hertz, in the examples, the long compilation of its own JSON library.
# GORACE spares each process a second's pause at its exit. make lint runs vet.
test-race:
	GORACE="atexit_sleep_ms=0 $$GORACE" go test -race -tags stdjson -vet=off -p $(JOBS) -parallel $(JOBS) \
		-exec "$(UNPRIVILEGED)" -run "$$RUN" -skip '$(SEQUENTIAL)|$(PRIVILEGED)' $(PKG)

# The race detector allocates, so tests that count allocations run without it.
test-plain:
	go test -vet=off -run 'Alloc|$(SEQUENTIAL)|$(PRIVILEGED)|TestCountHas' ./rpc . ./conn ./mempool ./rcqp \
		./internal/link ./internal/poller ./internal/softqp ./internal/stream ./bench/...
	CGO_ENABLED=0 go test -vet=off -tags sluice_purego ./internal/ibv

# These suites on the software queue pair, behind a model of each family of cards. A model allocates, and
# has a READ depth of its own.
DEVICE_SUITES := conn rpc rcqp cm
DEVICES ?= mlx5 irdma bnxt_re erdma cxgb4 mana
test-devices:
	go test -c -vet=off -ldflags=-w -o build/ $(DEVICE_SUITES:%=./%)
	printf '%s\n' $(foreach s,$(DEVICE_SUITES),$(DEVICES:%=% $(s))) | xargs -n 2 -P 10 sh -c \
		'cd $$1 && SLUICE_TEST_DEVICE=$$0 ../lab/unprivileged ../build/$$1.test -test.short -test.parallel $(JOBS) -test.skip "Alloc|DepthIsNever" -test.run "$$RUN" && echo "ok   $$0 $$1" || { echo "FAIL $$0 $$1"; exit 1; }'

# net/http's own tests, with Sluice's listeners and dialers.
test-nethttp:
	go run ./lab/nethttp -exec "$(UNPRIVILEGED)" -run "$$RUN"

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

# The ABI test and a short suite, against conda-forge's rdma-core, which is newer than Debian's.
NEW_CORE := $(CURDIR)/build/rdma-core
test-rdma-core: $(NEW_CORE)
	CPATH=$(NEW_CORE)/include go test -count=1 -run ABI ./internal/ibv
	RDMA_CORE=$(NEW_CORE) FABRICS=rxe lab/test-rdma ./internal/verbs ./lab/quirks

$(NEW_CORE):
	micromamba create -y -q -p $@ -c conda-forge rdma-core

test-cross:
	lab/test-cross

lint: $(if $(filter file,$(origin LINT)),lint-tool)
	@files=$$(gofmt -l .) && test -z "$$files" || { echo "run gofmt -w on:" $$files; exit 1; }
	go vet -tags cross,stdjson $(PACKAGES)
	CGO_ENABLED=0 go vet -tags sluice_purego ./internal/ibv
	@status=0; for m in $(MODULES); do \
		echo "golangci-lint: $$m"; \
		(cd $$m && "$(LINT)" run --build-tags cross,stdjson --allow-serial-runners ./...) || status=1; \
	done; exit $$status

lint-tool:
	@test "$$("$(LINT)" version --short 2>/dev/null)" = $(LINT_VERSION) || \
		go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v$(LINT_VERSION)

$(UCX):
	micromamba create -y -q -p $(abspath $@) -c conda-forge ucx=1.22

bench: | $(UCX)
	go run ./bench -ucx $(UCX) $(if $(AGAINST),-against $(AGAINST)) $(ARGS)

# The library's instructions for one message on RDMA.
bench-count:
	go run ./bench/count

bench-rdma: | $(UCX)
	go build -o build/bench ./bench
	$(if $(AGAINST),build/bench -against $(AGAINST) -build-only build/bench-against)
	VM_FABRIC=rxe VM_TIMEOUT=$${VM_TIMEOUT:-1800} lab/rdma-vm build/bench -fabric rdma -ucx $(UCX) $(if $(AGAINST),-against build/bench-against) $(ARGS)
