# The CUDA plug-in, its build against the host stand-in, and the checks of both. See docs/cuda.md.

# `make NVCC=` leaves it out, as do sanitized and cross builds.
IS_CROSS := $(if $(filter $(shell uname -m)-%,$(shell $(CC) -dumpmachine)),,yes)
NVCC ?= $(if $(SANITIZE)$(IS_CROSS),,$(firstword $(shell command -v nvcc) $(wildcard /usr/local/cuda/bin/nvcc)))
# Machine code for each; the last is also kept as PTX, which the driver compiles for newer cards.
CUDA_ARCHS ?= 75 80 90

CUDA_SOURCES := $(wildcard runtime/cuda/*.cu runtime/cuda/*.cpp)
CUDA_ROOT    := $(if $(NVCC),$(realpath $(dir $(realpath $(NVCC)))..))
CUBLAS       := $(if $(NVCC),$(firstword $(wildcard $(CUDA_ROOT)/lib*/libcublas.so $(CUDA_ROOT)/lib/*/libcublas.so)))
CUDA_CXXFLAGS := -fPIC -fvisibility=hidden -Wall -Wextra -Wno-missing-field-initializers -Wno-unknown-pragmas \
                 $(if $(WERROR),-Werror)
CUDA_EXPORTS  := $(if $(filter Darwin,$(shell uname)),,-Xlinker --version-script=runtime/cuda/exports.map)

NVCC_FLAGS = -std=c++17 -O2 -I. -Iinclude $(addprefix -Xcompiler=,$(CUDA_CXXFLAGS) -fno-exceptions) \
             $(if $(WERROR),-Werror all-warnings)
NVCC_CODE  = $(foreach a,$(CUDA_ARCHS),-gencode arch=compute_$a,code=sm_$a) \
             $(foreach a,$(lastword $(CUDA_ARCHS)),-gencode arch=compute_$a,code=compute_$a)
NVCC_LIBS  = -L$(dir $(CUBLAS)) -lcublas -Xlinker -rpath=$(dir $(CUBLAS))

# The .cpp files have no kernels, so they need no machine code.
$(BUILD)/obj/cuda/%.o: %
	@mkdir -p $(@D)
	$(filter ccache,$(CC)) $(NVCC) $(NVCC_FLAGS) $(if $(filter %.cu,$<),$(NVCC_CODE),-x cu -arch=compute_75) \
	    -MMD -MP -MF $(@:.o=.d) -c $< -o $@

$(BUILD)/ggkit-cuda.so: $(CUDA_SOURCES:%=$(BUILD)/obj/cuda/%.o) $(FORMAT_LIB)
	$(NVCC) -shared --no-device-link $^ $(NVCC_LIBS) $(FORMAT_LIBS) $(CUDA_EXPORTS) -o $@

$(BUILD)/cuda-ceilings: $(BUILD)/obj/cuda/bench/cuda_ceilings.cpp.o
	$(NVCC) --no-device-link $^ $(NVCC_LIBS) -o $@

all: cuda
cuda: $(if $(CUBLAS),$(BUILD)/ggkit-cuda.so)
	@echo "CUDA plug-in: $(if $(CUBLAS),built for $(CUDA_ARCHS:%=sm_%),not built (it needs nvcc and cuBLAS))"

# ---- No kernel may spill registers or keep an array in local memory, for any generation that this nvcc knows.

SPILL_ARCHS ?= $(filter $(addprefix sm_,75 80 86 89 90 100 120),$(shell $(NVCC) --list-gpu-code))

cuda-spills:
	$(if $(NVCC),,$(error cuda-spills needs nvcc))
	@set -e; for sm in $(SPILL_ARCHS); do \
	    for source in $(filter %.cu,$(CUDA_SOURCES)); do \
	        $(NVCC) $(NVCC_FLAGS) -arch=$$sm -Xptxas=-warn-spills,-warn-lmem-usage,-Werror -cubin $$source -o /dev/null; \
	    done; echo "$$sm: no spills"; done

# ---- The same source on the host. It gets a folder and a copy of the program to itself, out of the real one's way.

ifeq ($(origin CXX),default)
CXX := $(patsubst cc,c++,$(subst clang,clang++,$(subst gcc,g++,$(CC))))
endif
CUDA_HOST := $(BUILD)/cuda-host
CUDA_HOST_OBJECTS := $(patsubst %,$(CUDA_HOST)/obj/%.o,$(wildcard tests/cuda_host/*.cpp))
CUDA_HOST_CXX = $(CXX) -std=c++17 -pthread $(SANITIZE_FLAGS)

$(CUDA_HOST)/obj/%.o: %
	@mkdir -p $(@D)
	$(CUDA_HOST_CXX) -O2 -g1 -I. -Iinclude -Itests/cuda_host $(CUDA_CXXFLAGS) -Wshadow -Wno-pass-failed \
	    -fno-strict-aliasing $(if $(SANITIZE),,-fsanitize=alignment -fsanitize-undefined-trap-on-error) \
	    -MMD -MP -x c++ -c $< -o $@

$(CUDA_HOST)/ggkit-cuda.so: $(CUDA_SOURCES:%=$(CUDA_HOST)/obj/%.o) $(CUDA_HOST_OBJECTS) $(FORMAT_LIB)
	$(CUDA_HOST_CXX) -shared $^ $(FORMAT_LIBS) $(CUDA_EXPORTS) -o $@

$(CUDA_HOST)/cuda-ceilings: $(CUDA_HOST)/obj/bench/cuda_ceilings.cpp.o $(CUDA_HOST_OBJECTS) $(FORMAT_LIB)
	$(CUDA_HOST_CXX) $^ -o $@

$(CUDA_HOST)/ggkit: $(BUILD)/ggkit
	@mkdir -p $(@D)
	cp $< $@

$(BUILD)/gpu-threads $(CUDA_HOST)/gpu-threads: $(BUILD)/obj/tests/gpu_threads.o $(RUN_LIB) $(FORMAT_LIB)
	@mkdir -p $(@D)
	$(LINK) $^ $(RUN_LIBS) -o $@

cuda-host: $(addprefix $(CUDA_HOST)/,ggkit ggkit-cuda.so cuda-ceilings gpu-threads)
test-programs: $(if $(shell command -v $(filter-out ccache -%,$(CXX))),cuda-host)

# ---- Everything that needs a real card, for both GPU back ends.

gpu-check: all $(BUILD)/gpu-threads $(if $(CUBLAS),$(BUILD)/cuda-ceilings)
	$(PYTHON) bench/gpu_check.py --build $(BUILD) $(GPU_CHECK_FLAGS)

.PHONY: cuda cuda-spills cuda-host gpu-check
