# Calibration statistics need speed more than the same last bit on every machine.
$(BUILD)/obj/measure/gemm.o: FILE_CFLAGS = -ffp-contract=fast
