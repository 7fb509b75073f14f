# Installing, packages and fuzzing. Included by the Makefile.

DIST ?= dist
REVISION ?= 1
FUZZ_SECONDS ?= 60
FUZZ_TARGETS ?= $(basename $(notdir $(wildcard fuzz/targets/*.rs)))

PACKAGE := BUILT="$(BUILT)" SLURM_INCLUDE="$(SLURM_INCLUDE)" DIST="$(DIST)" REVISION="$(REVISION)"

TEST_TARGETS += test-packages

.PHONY: built install uninstall deb rpm test-packages fuzz

# Under sudo there is often no cargo, and what `make` built is used as it is.
built:
	@if $(CARGO) --version >/dev/null 2>&1; then \
	    $(MAKE) --no-print-directory build || { packaging/missing.sh "$(SLURM_INCLUDE)"; exit 1; }; \
	elif [ -x "$(BUILT)/bin/gpupower" ]; then \
	    echo "No cargo here: using the programs in $(BUILT)."; \
	else \
	    echo "No cargo here, and nothing in $(BUILT). Run make as a user who has Rust first." >&2; \
	    exit 1; \
	fi

install: built
	packaging/install.sh "$(BUILT)" "$(DESTDIR)" "$(PREFIX)"

uninstall:
	packaging/uninstall.sh "$(DESTDIR)" "$(PREFIX)"

deb rpm: built
	$(PACKAGE) packaging/$@.sh

test-packages: tools-for-tests
	SUITE="$(SUITE)" PROFILE="$(PROFILE)" CARGO="$(CARGO)" TEST_THREADS="$(TEST_THREADS)" tests/packages/run.sh $(ONLY)

# The parsers have no unsafe code, so no sanitizer is needed, and with it no nightly compiler.
fuzz:
	@$(CARGO) fuzz --version >/dev/null || { echo "Run: cargo install --locked cargo-fuzz" >&2; exit 1; }
	set -e; for name in $(FUZZ_TARGETS); do \
	    mkdir -p fuzz/corpus/$$name; \
	    $(CARGO) fuzz run --sanitizer none $(if $(filter dev,$(PROFILE)),--dev) $$name \
	        fuzz/corpus/$$name fuzz/seeds/$$name -- -max_total_time=$(FUZZ_SECONDS) -timeout=20; \
	done
