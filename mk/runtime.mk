# Calibration statistics need speed more than the same last bit on every machine.
$(BUILD)/obj/measure/gemm.o: FILE_CFLAGS = -ffp-contract=fast

# A stand-in for a GPU; and proof that a program which only runs models needs none of the tools.
$(BUILD)/tests/mock_gpu.so: $(BUILD)/obj/tests/mock_gpu.o $(RUN_LIB) $(FORMAT_LIB)
	@mkdir -p $(@D)
	$(LINK) -shared $^ $(RUN_LIBS) -o $@

$(BUILD)/tests/runtime_alone: $(BUILD)/obj/tests/unit/test_runtime.o $(RUN_LIB) $(FORMAT_LIB)
	@mkdir -p $(@D)
	$(LINK) $^ $(call packages,libs,cmocka) $(RUN_LIBS) -o $@

test-programs: $(BUILD)/tests/mock_gpu.so $(BUILD)/tests/runtime_alone
