# ---- CPU kernels

# Tracking every variable through the unrolled kernels would double the time that they take to compile.
ISA := $(BUILD)/obj/runtime/cpu/isa
$(ISA)_%.o: FILE_CFLAGS += $(if $(filter -g,$(CFLAGS)),-g1)

# Only these objects may use the wider instruction sets; runtime/cpu/choose.c decides at run time which to call.
MACHINE := $(shell $(CC) -dumpmachine)
ifneq ($(filter x86_64% amd64%,$(MACHINE)),)
$(ISA)_avx2.o $(ISA)_avxvnni.o $(ISA)_avx512.o: FILE_CFLAGS += -mavx2 -mfma -mf16c
$(ISA)_avxvnni.o: FILE_CFLAGS += -mavxvnni
$(ISA)_avx512.o: FILE_CFLAGS += -mavx512f -mavx512bw -mavx512vl -mavx512vnni

# The same source once more over tests/cpu/immintrin.h, so that any x86 processor can test it.
ifneq ($(wildcard /usr/include/simde /usr/local/include/simde),)
$(BUILD)/tests/test_cpu: $(BUILD)/obj/tests/cpu/emulated_avx512.o $(BUILD)/obj/tests/cpu/emulated_avxvnni.o
endif
$(BUILD)/obj/tests/cpu/emulated_%.o: runtime/cpu/isa_%.c
	@mkdir -p $(@D)
	$(COMPILE) -Itests/cpu -O1 -g1 -Wno-psabi -DSMALL_CODE -Dgk_cpu_$*=emulated_$* -MMD -MP -c $< -o $@
else ifneq ($(filter aarch64% arm64%,$(MACHINE)),)
$(ISA)_neon.o: FILE_CFLAGS += -march=armv8.2-a+dotprod
endif

# ---- Benchmarks

$(BUILD)/ceiling: $(BUILD)/obj/bench/ceiling.o $(RUN_LIB) $(FORMAT_LIB)
	$(LINK) $^ $(RUN_LIBS) -o $@

# make bench BENCH="--llama DIR --ik DIR"; BENCH=--help lists the options.
bench: all $(BUILD)/ceiling
	GGKIT_BUILD=$(BUILD) $(PYTHON) bench/inference.py $(BENCH)

.PHONY: bench
