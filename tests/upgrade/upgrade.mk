# The upgrade from a released commit, and the fixtures of its stored formats. Included by the Makefile.

RELEASED ?= 255765c
TEST_TARGETS += test-upgrade

# The sandbox starts with the released build installed.
WITH_RELEASED_BUILD = released=$$(tests/upgrade/stage-release.sh $(RELEASED) $(SUITE)) && \
	GPUPOWER_SUITE=$(SUITE) GPUPOWER_STAGE=$$released
FIXTURES = tests/formats/fixtures/$(RELEASED)/$(SUITE)

.PHONY: test-upgrade fixtures

test-upgrade: stage
	$(WITH_RELEASED_BUILD) GPUPOWER_UPGRADE_TO=$(abspath $(STAGE))/usr/local \
	    $(CARGO) test -p gpupower-upgrade-tests -- --include-ignored --test-threads=$(TEST_THREADS) $(ONLY)

fixtures: stage
	$(WITH_RELEASED_BUILD) $(CARGO) run -q -p gpupower-upgrade-tests --example capture-fixtures >$(TARGET)/fixtures.tar
	rm -rf $(FIXTURES)
	mkdir -p $(FIXTURES)
	tar -x -f $(TARGET)/fixtures.tar -C $(FIXTURES)
