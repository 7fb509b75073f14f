# The benchmark of 1,000 simulated BMCs. Included by the Makefile.

.PHONY: bench-out-of-band

bench: bench-out-of-band

bench-out-of-band: stage
	$(CARGO) run $(AS_ROOT) --profile $(PROFILE) -p bmc-sim -- $(STAGE)/usr/local/bin/gpupower
