PREFIX ?= /usr/local
DESTDIR ?=
CARGO ?= cargo
# The directory that holds slurm/spank.h, when the compiler does not find it by itself.
SLURM_INCLUDE ?=
# The Debian release of the sandbox, and with it Slurm's: bookworm 22.05, trixie 24.11, forky 26.05.
SUITE ?= $(firstword $(filter bookworm trixie forky,$(shell . /etc/os-release; echo $$VERSION_CODENAME)) forky)
SUITES := bookworm trixie forky
PROFILE ?= release
# Tests on Slurm mostly wait, so more of them run at once than there are cores.
TEST_THREADS ?= 8
# What `make test` runs. The included makefiles append to it.
TEST_TARGETS := test-unit

TARGET := $(or $(CARGO_TARGET_DIR),target)
OUT := $(TARGET)/$(if $(filter dev,$(PROFILE)),debug,$(PROFILE))
BUILT := $(TARGET)/built
# The tests of `gpupower limit` need root, as the sandbox does.
AS_ROOT := $(if $(filter 0,$(shell id -u)),,--config 'target."cfg(unix)".runner="sudo -E"')
STAGE := $(TARGET)/stage/$(SUITE)
RUFF := $(TARGET)/venv/bin/ruff

# $(call compile,INCLUDE_DIRECTORY,OUTPUT_DIRECTORY) builds the three programs into the layout of a prefix.
define compile
	SLURM_INCLUDE="$(1)" $(CARGO) build --profile $(PROFILE) -p gpupower-spank -p gpupower-hook -p gpupower
	install -D -m 755 "$(OUT)/gpupower" "$(2)/bin/gpupower"
	install -D -m 755 "$(OUT)/gpupower-hook" "$(2)/lib/gpupower/gpupower-hook"
	install -D -m 644 "$(OUT)/libspank_gpupower.so" "$(2)/lib/gpupower/spank_gpupower.so"
endef

.PHONY: build tools tools-for-tests stage demo demo-shell test test-unit test-slurm test-releases lint audit bench
.NOTPARALLEL:

build:
	$(call compile,$(SLURM_INCLUDE),$(BUILT))

# Build tools and headers only. Slurm's daemons, munge and MariaDB go into the sandbox's own root.
tools:
	@tests/sandbox/tools.sh

tools-for-tests:
	@tests/sandbox/tools.sh --tests

stage: tools
	@tests/sandbox/stage-sim.sh
	$(call compile,$$(tests/sandbox/root.sh $(SUITE))/usr/include,$(STAGE)/usr/local)

demo: stage
	@GPUPOWER_SUITE=$(SUITE) $(CARGO) run -q -p gpupower-sandbox --bin demo

demo-shell: stage
	@GPUPOWER_SUITE=$(SUITE) $(CARGO) run -q -p gpupower-sandbox --bin demo -- --shell

test-unit: tools-for-tests stage
	GPUPOWER_SUITE=$(SUITE) $(CARGO) test $(AS_ROOT) --workspace --exclude gpupower-spank --exclude gpupower-tests

test-slurm: stage
	GPUPOWER_SUITE=$(SUITE) $(CARGO) test -p gpupower-tests -- --test-threads=$(TEST_THREADS) $(ONLY)

test-releases:
	set -e; for suite in $(SUITES); do $(MAKE) test-slurm SUITE=$$suite; done

# clippy::incompatible_msrv checks the code against `rust-version` in Cargo.toml.
lint: tools-for-tests $(RUFF)
	$(CARGO) fmt --all --check
	$(CARGO) clippy --workspace --all-targets -- -D warnings -D clippy::incompatible_msrv
	git ls-files -z '*.sh' .ci/run | xargs -0 shellcheck
	$(RUFF) check --no-cache tests
	$(RUFF) format --no-cache --check tests

$(RUFF):
	python3 -m venv $(TARGET)/venv
	$(TARGET)/venv/bin/pip install --quiet --disable-pip-version-check 'ruff==0.14.*'

# Not part of `make test`, since it downloads the RustSec advisory database.
audit:
	@$(CARGO) audit --version >/dev/null || { echo "Run: cargo install --locked cargo-audit" >&2; exit 1; }
	$(CARGO) audit --deny warnings

# Slurm 26.05 by default, which the targets for accounting are set for. Takes about an hour.
bench: SUITE = forky
bench:
	$(MAKE) stage SUITE=$(SUITE)
	$(CARGO) build --release -p gpupower-bench
	set -e; for run in hooks amd-hooks live tuner fan-in fan-out 'soak throughput' 'soak mixed' 'soak outages' 'report 100000' tune schedules; do \
		echo "== $$run"; GPUPOWER_SUITE=$(SUITE) $(TARGET)/release/$$run; done

-include packaging/packaging.mk tests/*/*.mk

test: $(TEST_TARGETS) test-releases
