# Tests in an emulated node with systemd, cgroups and Slurm 26.05.
#
#   make test-vm [ONLY=filter]     boots, runs the scenarios and stops
#   make test-vm KEEP=1            pauses the machine at the end; the next run resumes it with the new build
#   make vm-run LINE='sinfo'       runs a line as root in the kept machine
#   make vm-stop                   stops the kept machine

VM_DIRECTORY := $(TARGET)/vm
VM_PAYLOAD := $(VM_DIRECTORY)/payload/usr
VM = $(TARGET)/debug/vm --work-directory "$(VM_DIRECTORY)"

TEST_TARGETS += test-vm
.PHONY: vm-stage test-vm vm-run vm-stop

vm-stage:
	@tests/vm/tools.sh
	$(MAKE) stage SUITE=forky
	$(CARGO) build -p gpupower-vm
	rm -rf "$(VM_PAYLOAD)"
	install -D -t "$(VM_PAYLOAD)/lib" "$(TARGET)/stage/sim/libnvidia-ml.so.1"
	install -D -t "$(VM_PAYLOAD)/local/bin" "$(TARGET)/stage/sim/gpu-load" "$(TARGET)/debug/vm-guest"
	cp -R "$(TARGET)/stage/forky/usr/local" "$(VM_PAYLOAD)"

test-vm: vm-stage
	GPUPOWER_BUILD_PROFILE=$(PROFILE) $(VM) $(if $(KEEP),--keep) test $(ONLY)

vm-run:
	@$(VM) --keep run "$$LINE"

vm-stop:
	@$(VM) stop
