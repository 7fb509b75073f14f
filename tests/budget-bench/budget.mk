# BUDGET_DATA names the directory of the measured curves; docs/budget.md describes it.
.PHONY: bench-budget
bench: bench-budget
bench-budget: SUITE = forky
bench-budget:
	$(MAKE) stage SUITE=$(SUITE)
	$(CARGO) build --release -p gpupower-budget-bench
	$(if $(BUDGET_DATA),$(TARGET)/release/gpupower-budget-bench week $(BUDGET_DATA))
	$(TARGET)/release/gpupower-budget-bench faults
	$(TARGET)/release/gpupower-budget-bench scale
	GPUPOWER_SUITE=$(SUITE) $(TARGET)/release/budget-live
