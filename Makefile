# One non-recursive Makefile. `make help` lists the targets.

BUILD  ?= build
CFLAGS ?= -O2 -g
CLANG  ?= clang
PYTHON ?= $(firstword $(foreach p,python3 /usr/bin/python3,$(shell $p -c 'import xdist, numpy, jinja2' 2>/dev/null && echo $p)) python3)

PREFIX ?= /usr/local
VERSION := $(shell sed -n 's/.*GK_VERSION "\(.*\)"/\1/p' include/ggkit_format.h)
CORES   := $(shell getconf _NPROCESSORS_ONLN)
MACOS   := $(filter Darwin,$(shell uname))

.DEFAULT_GOAL := all
ifeq ($(MAKELEVEL)$(filter clean,$(MAKECMDGOALS)),0)
MAKEFLAGS += -j$(CORES)
endif

help:
	@echo "make deps        install missing system packages"
	@echo "make             build $(BUILD)/ggkit, the libraries, the examples and any GPU plug-ins"
	@echo "make demo        upgrade an old file, inspect it and generate from it"
	@echo "make test        run the tests (TESTS=... passes arguments to pytest)"
	@echo "make lint        check formatting and run the linters"
	@echo "make bench       measure speed against peers (BENCH=--help)"
	@echo "make gpu-check   check and time the back ends on a real GPU"
	@echo "make gpu-bundle  pack that check for a machine that has a card but no packages"
	@echo "make fuzz        run each fuzzer for ten minutes (FUZZ=--help)"
	@echo "make install     install under PREFIX and DESTDIR; also uninstall, dist, deb and clean"

# Make reads an included file again after remaking it, so the rest of this one sees the new packages.
deps: ; @:
ifeq ($(filter deps,$(MAKECMDGOALS))$(MAKE_RESTARTS),deps)
include $(BUILD)/deps.stamp
$(BUILD)/deps.stamp: FORCE
	@packaging/deps
	@mkdir -p $(@D) && touch $@
endif

# ---- Flags

packages = $(shell pkg-config --$1 $2 2>/dev/null)
RUN_PACKAGES   := json-c libpcre2-8 libutf8proc
TOOLS_PACKAGES := json-c minizip zlib libdeflate libcrypto libpcre2-8 yaml-0.1
CLI_PACKAGES   := libcurl libedit

WARNINGS := -Wall -Wextra -Wshadow -Wvla -Wformat=2 -Wstrict-prototypes -Wmissing-prototypes -Wundef \
            -Wno-missing-field-initializers -Wno-pass-failed $(if $(WERROR),-Werror)
GK_CPPFLAGS := -I. -Iinclude -D_GNU_SOURCE -D_FILE_OFFSET_BITS=64 \
               $(patsubst -I%,-isystem %,$(call packages,cflags,$(RUN_PACKAGES) $(TOOLS_PACKAGES) $(CLI_PACKAGES)))
# No fused multiply-add unless written out, so that files come out the same on every machine.
GK_CFLAGS := -std=c11 -fPIC -fvisibility=hidden -ffp-contract=off -fno-math-errno -pthread -fopenmp-simd $(WARNINGS)
SANITIZE_FLAGS := $(if $(SANITIZE),-fsanitize=$(SANITIZE) -fno-sanitize-recover=all -fno-omit-frame-pointer)
COMPILE = $(CC) $(GK_CPPFLAGS) $(CPPFLAGS) $(GK_CFLAGS) $(SANITIZE_FLAGS) $(CFLAGS) $(FILE_CFLAGS)
LINK    = $(CC) -pthread $(SANITIZE_FLAGS) $(CFLAGS) $(LDFLAGS)
FORMAT_LIBS := $(call packages,libs,libutf8proc) -lm
RUN_LIBS   := $(call packages,libs,$(RUN_PACKAGES)) -ldl -lm
TOOLS_LIBS := $(call packages,libs,$(TOOLS_PACKAGES)) $(RUN_LIBS)
CLI_LIBS   := $(call packages,libs,$(filter-out libcurl,$(CLI_PACKAGES))) $(TOOLS_LIBS)

# Plain loops over weights, which -O2 leaves scalar.
$(patsubst %,$(BUILD)/obj/format/%.o,decode decode_codebook adapters values): FILE_CFLAGS := -O3
# Calibration statistics need speed more than the same last bit on every machine.
$(BUILD)/obj/calibrate/gemm.o: FILE_CFLAGS = -ffp-contract=fast

# ---- Libraries and the program

objects = $(patsubst %.c,$(BUILD)/obj/%.o,$(wildcard $(addsuffix /*.c,$1)))
FORMAT_OBJECTS := $(call objects,base format format/legacy model) $(filter $(BUILD)/obj/api/file_%,$(call objects,api))
RUN_OBJECTS    := $(call objects,text runtime runtime/lower runtime/reference runtime/cpu)
TOOLS_OBJECTS  := $(filter-out $(FORMAT_OBJECTS),$(call objects,quantize convert migrate runtime/selftest calibrate api))
SERVE_OBJECTS  := $(call objects,serve)
PARSER_OBJECTS := $(patsubst %,$(BUILD)/obj/serve/%.o,request messages fields calls)
CLI_OBJECTS    := $(call objects,hub cli) $(SERVE_OBJECTS)
FORMAT_LIB := $(BUILD)/libggkit-format.a
RUN_LIB    := $(BUILD)/libggkit-run.a
TOOLS_LIB  := $(BUILD)/libggkit-tools.a
LIBRARIES  := $(TOOLS_LIB) $(RUN_LIB) $(FORMAT_LIB)

all: program $(BUILD)/libggkit.a $(BUILD)/libggkit.so vulkan cuda
program: $(BUILD)/ggkit

$(BUILD)/obj/%.o: %.c
	@mkdir -p $(@D)
	$(COMPILE) -MMD -MP -c $< -o $@

$(FORMAT_LIB): $(FORMAT_OBJECTS)
$(RUN_LIB): $(RUN_OBJECTS)
$(TOOLS_LIB): $(TOOLS_OBJECTS)
$(LIBRARIES) $(BUILD)/libggkit.a:
	@rm -f $@
	$(AR) rcs $@ $^

$(BUILD)/ggkit: $(CLI_OBJECTS) $(LIBRARIES)
	$(LINK) $^ $(CLI_LIBS) -o $@

$(BUILD)/obj/serve/http.o: $(BUILD)/obj/serve/page.inc
$(BUILD)/obj/serve/http.o: FILE_CFLAGS := -I$(BUILD) $(call packages,cflags,libmicrohttpd)
$(BUILD)/obj/serve/page.inc: serve/page.html
	@mkdir -p $(@D)
	od -An -v -tu1 $< | sed 's/[0-9][0-9]*/&,/g' >$@

SONAME := libggkit.so.$(firstword $(subst ., ,$(VERSION)))
ELF_SHARED := -Wl,-soname=$(SONAME),--version-script=packaging/exports.map,--gc-sections

$(BUILD)/libggkit.a $(BUILD)/libggkit.so: $(FORMAT_OBJECTS) $(RUN_OBJECTS) $(TOOLS_OBJECTS)
$(BUILD)/libggkit.so:
	$(LINK) -shared $^ $(TOOLS_LIBS) -o $@ \
	    $(if $(MACOS),-install_name $(PREFIX)/lib/$(SONAME),$(ELF_SHARED))

demo: $(BUILD)/ggkit
	$< migrate tests/data/legacy/small-ggjt1-q4_0.bin $(BUILD)/demo.gguf --force
	$< inspect $(BUILD)/demo.gguf --summary
	$< run $(BUILD)/demo.gguf "The king" -n 64 --seed 1

# ---- CPU kernels

# Tracking every variable through the unrolled kernels would double the time that they take to compile.
ISA := $(BUILD)/obj/runtime/cpu/isa
$(ISA)_%.o: FILE_CFLAGS += $(if $(filter -g,$(CFLAGS)),-g1)

# Only these objects may use the wider instruction sets; runtime/cpu/choose.c decides at run time which to call.
MACHINE := $(shell $(CC) -dumpmachine)
ifneq ($(filter x86_64% amd64%,$(MACHINE)),)
$(ISA)_avx2.o $(ISA)_avxvnni.o $(ISA)_avx512.o: FILE_CFLAGS += -mavx2 -mfma -mf16c
$(ISA)_avxvnni.o: FILE_CFLAGS += -mavxvnni
# These are AVX2's kernels but for one instruction and the tile sizes, and take minutes to compile with sanitizers.
$(ISA)_avxvnni.o $(BUILD)/obj/tests/mocks/cpu/emulated_avxvnni.o: SANITIZE_FLAGS :=
$(ISA)_avx512.o: FILE_CFLAGS += -mavx512f -mavx512bw -mavx512vl -mavx512vnni

# The same source once more over tests/mocks/cpu/immintrin.h, so that any x86 processor can test it.
ifneq ($(wildcard /usr/include/simde /usr/local/include/simde),)
$(BUILD)/tests/test_cpu: $(BUILD)/obj/tests/mocks/cpu/emulated_avx512.o $(BUILD)/obj/tests/mocks/cpu/emulated_avxvnni.o
endif
$(BUILD)/obj/tests/mocks/cpu/emulated_%.o: runtime/cpu/isa_%.c
	@mkdir -p $(@D)
	$(COMPILE) -Itests/mocks/cpu -O1 -g1 -Wno-psabi -DSMALL_CODE= -Dgk_cpu_$*=emulated_$* -MMD -MP -c $< -o $@
else ifneq ($(filter aarch64% arm64%,$(MACHINE)),)
$(ISA)_neon.o: FILE_CFLAGS += -march=armv8.2-a+dotprod
endif

# ---- The Vulkan plug-in. `make VULKAN=` leaves it out.

GLSLC ?= glslc
VULKAN_LIBS := $(call packages,libs,vulkan)
VULKAN := $(and $(VULKAN_LIBS),$(shell command -v $(GLSLC)))
VULKAN_OBJECTS := $(call objects,runtime/vulkan)

# An older glslc lacks the extensions of some shaders. They are left out, and their twins run instead.
glslc_lacks = $(shell printf '\043version 450\n\043extension $(1) : require\nvoid main() {}\n' | \
    $(GLSLC) --target-env=vulkan1.1 -fshader-stage=compute -c - -o - >/dev/null 2>&1 || echo yes)
SHADERS := $(filter-out $(if $(VULKAN),$(if $(call glslc_lacks,GL_KHR_cooperative_matrix),%_cooperative.comp) \
    $(if $(call glslc_lacks,GL_EXT_spirv_intrinsics),%_dot.comp)),$(wildcard runtime/vulkan/shaders/*.comp))
SHADER_CODE := $(patsubst %.comp,$(BUILD)/obj/%.inc,$(SHADERS))
VULKAN_CFLAGS ?= $(call packages,cflags,vulkan)

$(BUILD)/vulkan-tools: FORCE
	@mkdir -p $(@D)
	@echo '$(GLSLC) $(VULKAN_CFLAGS) $(SHADERS)' | cmp -s - $@ || echo '$(GLSLC) $(VULKAN_CFLAGS) $(SHADERS)' > $@

$(SHADER_CODE) $(VULKAN_OBJECTS): $(BUILD)/vulkan-tools

$(BUILD)/obj/%.inc: %.comp $(wildcard runtime/vulkan/shaders/*.glsl) runtime/vulkan/shaders/interface.h
	@mkdir -p $(@D)
	$(GLSLC) --target-env=vulkan1.1 -O -Werror -mfmt=c $< -o $@

$(BUILD)/ggkit-shaders.h: $(SHADER_CODE)
	for f in $^; do name=$$(basename $$f .inc); \
	    printf '\043define HAS_%s\nstatic const uint32_t %s_code[] = %s;\n' $$name $$name "$$(cat $$f)"; done > $@

$(BUILD)/obj/runtime/vulkan/kernels.o: $(BUILD)/ggkit-shaders.h
tidy: $(if $(VULKAN),$(BUILD)/ggkit-shaders.h)
$(VULKAN_OBJECTS): FILE_CFLAGS = -I$(BUILD) $(VULKAN_CFLAGS)

# The format library's public functions stay hidden, so that the plug-in exports one symbol.
$(BUILD)/ggkit-vulkan.so: $(VULKAN_OBJECTS) $(BUILD)/obj/runtime/program.o $(FORMAT_LIB)
	$(LINK) -shared $^ $(VULKAN_LIBS) $(FORMAT_LIBS) -ldl -o $@ \
	    $(if $(MACOS),-Xlinker -exported_symbol -Xlinker _gk_plugin_backend,-Xlinker --exclude-libs=ALL)

$(BUILD)/tests/vulkan-spy.so: tests/mocks/vulkan_spy.c
	@mkdir -p $(@D)
	$(CC) $(GK_CPPFLAGS) $(VULKAN_CFLAGS) -std=c11 -O1 -fPIC $(WARNINGS) -shared $< -ldl -o $@

test-programs: $(if $(MACOS),,$(if $(VULKAN),$(BUILD)/tests/vulkan-spy.so))

vulkan: $(if $(VULKAN),$(BUILD)/ggkit-vulkan.so)
	@echo "Vulkan plug-in: $(if $(VULKAN),built$(if $(filter %_cooperative.comp,$(SHADERS)),, without cooperative matrices (they need a newer glslc)),not built (it needs glslc and the Vulkan loader's headers))"

# ---- The CUDA plug-in, its build against the host stand-in, and the checks of both. See docs/cuda.md.

# `make NVCC=` leaves it out, as do sanitized and cross builds.
IS_CROSS := $(if $(filter $(shell uname -m)-%,$(shell $(CC) -dumpmachine)),,yes)
NVCC ?= $(if $(SANITIZE)$(IS_CROSS),,$(firstword $(shell command -v nvcc) $(wildcard /usr/local/cuda/bin/nvcc)))
# Machine code for each; the last is also kept as PTX, which a driver as new as the toolkit compiles for later cards.
CUDA_ARCHS ?= 75 80 90

CUDA_SOURCES := $(wildcard runtime/cuda/*.cu runtime/cuda/*.cpp)
CUDA_CXXFLAGS := -fPIC -fvisibility=hidden -Wall -Wextra -Wno-missing-field-initializers -Wno-unknown-pragmas \
                 $(if $(WERROR),-Werror)
CUDA_EXPORTS  := $(if $(filter Darwin,$(shell uname)),,-Xlinker --version-script=runtime/cuda/exports.map)

NVCC_FLAGS = -std=c++17 -O2 -I. -Iinclude $(addprefix -Xcompiler=,$(CUDA_CXXFLAGS) -fno-exceptions) \
             $(if $(WERROR),-Werror all-warnings $(NO_SPILLS))
NO_SPILLS := -Xptxas=-warn-spills,-warn-lmem-usage,-Werror
NVCC_CODE = $(foreach a,$(CUDA_ARCHS),-gencode arch=compute_$a,code=sm_$a) \
            $(foreach a,$(patsubst %a,%,$(lastword $(CUDA_ARCHS))),-gencode arch=compute_$a,code=compute_$a)

# Its date changes only when the toolkit or the cards do.
$(BUILD)/obj/cuda/settings: FORCE
	@mkdir -p $(@D)
	@echo '$(NVCC) $(CUDA_ARCHS)' | cmp -s - $@ || echo '$(NVCC) $(CUDA_ARCHS)' >$@

# The .cpp files have no kernels, so they need no machine code.
$(BUILD)/obj/cuda/%.o: % $(BUILD)/obj/cuda/settings
	@mkdir -p $(@D)
	$(filter ccache,$(CC)) $(NVCC) $(NVCC_FLAGS) $(if $(filter %.cu,$<),$(NVCC_CODE),-x cu -arch=compute_75) \
	    -MMD -MP -MF $(@:.o=.d) -c $< -o $@

$(BUILD)/ggkit-cuda.so: $(CUDA_SOURCES:%=$(BUILD)/obj/cuda/%.o) $(BUILD)/obj/runtime/program.o $(FORMAT_LIB)
	$(NVCC) -shared --no-device-link $^ $(FORMAT_LIBS) $(CUDA_EXPORTS) -o $@

$(BUILD)/cuda-ceilings: $(BUILD)/obj/cuda/bench/gpu/ceilings.cpp.o
	$(NVCC) --no-device-link $^ -ldl -o $@

cuda: $(if $(NVCC),$(BUILD)/ggkit-cuda.so)
	@echo "CUDA plug-in: $(if $(NVCC),built for $(CUDA_ARCHS:%=sm_%),not built (it needs nvcc))"

# No kernel may spill registers or keep an array in local memory, for any generation that this nvcc knows.

SPILL_ARCHS ?= $(filter 75 80 86 89 90 100 120,$(subst sm_,,$(shell $(NVCC) --list-gpu-code))) 90a

$(BUILD)/obj/cuda/spills-%: FORCE
	$(if $(NVCC),,$(error cuda-spills needs nvcc))
	@for source in $(filter %.cu,$(CUDA_SOURCES)); do \
	    $(NVCC) $(NVCC_FLAGS) -gencode arch=compute_$*,code=sm_$* $(NO_SPILLS) -cubin $$source -o /dev/null || exit; done
	@echo "sm_$*: no spills"

cuda-spills: $(if $(NVCC),$(SPILL_ARCHS:%=$(BUILD)/obj/cuda/spills-%),$(BUILD)/obj/cuda/spills-none)

# The same source on the host. It gets a folder and a copy of the program to itself, out of the real one's way.

ifeq ($(origin CXX),default)
CXX := $(patsubst cc,c++,$(subst clang,clang++,$(subst gcc,g++,$(CC))))
endif
CUDA_HOST := $(BUILD)/cuda-host
CUDA_HOST_OBJECTS := $(patsubst %,$(CUDA_HOST)/obj/%.o,$(wildcard tests/mocks/cuda_host/*.cpp))
# Two of clang's checks need a C++ run-time library that the program, being C, does not carry.
CUDA_HOST_CXX = $(CXX) -std=c++17 -pthread $(SANITIZE_FLAGS) $(if $(findstring clang,$(CXX)),-fno-sanitize=function -fno-sanitize=vptr)

$(CUDA_HOST)/obj/%.o: %
	@mkdir -p $(@D)
	$(CUDA_HOST_CXX) $(if $(SANITIZE),-O1,-O2) -g1 -I. -Iinclude -Itests/mocks/cuda_host $(CUDA_CXXFLAGS) -Wshadow -Wno-pass-failed \
	    -fno-strict-aliasing $(if $(SANITIZE),,-fsanitize=alignment -fsanitize-undefined-trap-on-error) \
	    -MMD -MP -x c++ -c $< -o $@

$(CUDA_HOST)/ggkit-cuda.so: $(CUDA_SOURCES:%=$(CUDA_HOST)/obj/%.o) $(CUDA_HOST_OBJECTS) $(BUILD)/obj/runtime/program.o $(FORMAT_LIB)
	$(CUDA_HOST_CXX) -shared $^ $(FORMAT_LIBS) $(CUDA_EXPORTS) -o $@

$(CUDA_HOST)/cuda-ceilings: $(CUDA_HOST)/obj/bench/gpu/ceilings.cpp.o $(CUDA_HOST_OBJECTS) $(FORMAT_LIB)
	$(CUDA_HOST_CXX) $^ -ldl -o $@

$(CUDA_HOST)/ggkit: $(BUILD)/ggkit
	@mkdir -p $(@D)
	cp $< $@

$(BUILD)/gpu-check $(CUDA_HOST)/gpu-check: $(call objects,bench/gpu runtime/selftest) $(RUN_LIB) $(FORMAT_LIB)
	@mkdir -p $(@D)
	$(LINK) $^ $(RUN_LIBS) -o $@

$(BUILD)/tiny.gguf $(CUDA_HOST)/tiny.gguf: tests/data/models/gqa-q4_0.gguf
	@mkdir -p $(@D)
	cp $< $@

cuda-host: $(addprefix $(CUDA_HOST)/,ggkit ggkit-cuda.so cuda-ceilings gpu-check tiny.gguf)
test-programs: $(if $(shell command -v $(filter-out ccache -%,$(CXX))),cuda-host)

# Everything that needs a real card, for both GPU back ends.

gpu-bundle: all $(BUILD)/gpu-check $(BUILD)/tiny.gguf $(if $(NVCC),$(BUILD)/cuda-ceilings)
	packaging/gpu-bundle $(BUILD) $(BUILD)/gpu-bundle

gpu-check: gpu-bundle
	$(BUILD)/gpu-bundle/check $(GPU_CHECK_FLAGS)

# ---- The examples, and the programs through which tests reach the sampler and the template engine

EXAMPLES    := $(patsubst %.c,$(BUILD)/%,$(wildcard examples/*.c))
TEXT_PROBES := $(addprefix $(BUILD)/tests/support/,constrain render sample)

# Each links only the libraries that it needs, which shows that files need no runtime, and generating no tools.
$(addprefix $(BUILD)/examples/,metadata tensor write): $(FORMAT_LIB)
$(BUILD)/examples/simple $(TEXT_PROBES): $(RUN_LIB) $(FORMAT_LIB)
$(addprefix $(BUILD)/examples/,upgrade shrink): $(LIBRARIES)
$(EXAMPLES) $(TEXT_PROBES): $(BUILD)/%: $(BUILD)/obj/%.o
	@mkdir -p $(@D)
	$(LINK) $^ $(if $(filter $(TOOLS_LIB),$^),$(TOOLS_LIBS),$(if $(filter $(RUN_LIB),$^),$(RUN_LIBS),$(FORMAT_LIBS))) -o $@

program: $(EXAMPLES)
test-programs: $(TEXT_PROBES)

# ---- Installing

ROOT := $(DESTDIR)$(PREFIX)
MANUALS := man:man/man1/ggkit.1 bash:bash-completion/completions/ggkit zsh:zsh/site-functions/_ggkit \
           fish:fish/vendor_completions.d/ggkit.fish

install: all
	install -d $(foreach d,bin include lib/ggkit lib/pkgconfig $(addprefix share/doc/ggkit/,docs spec examples),"$(ROOT)/$d")
	install $(BUILD)/ggkit "$(ROOT)/bin"
	install -m 644 include/*.h "$(ROOT)/include"
	install -m 644 $(BUILD)/libggkit.a "$(ROOT)/lib"
	install $(BUILD)/libggkit.so "$(ROOT)/lib/libggkit.so.$(VERSION)"
	ln -sf libggkit.so.$(VERSION) "$(ROOT)/lib/$(SONAME)"
	ln -sf $(SONAME) "$(ROOT)/lib/libggkit.so"
	for plugin in $(BUILD)/ggkit-*.so; do test ! -e $$plugin || install $$plugin "$(ROOT)/lib/ggkit" || exit; done
	sed -e 's|@PREFIX@|$(PREFIX)|; s|@VERSION@|$(VERSION)|; s|@PRIVATE_LIBS@|$(TOOLS_LIBS) -pthread|' \
	    -e 's|@RPATH@|$(if $(filter /usr,$(PREFIX)),,$(RPATH))|' packaging/ggkit.pc.in > "$(ROOT)/lib/pkgconfig/ggkit.pc"
	for manual in $(MANUALS); do file="$(ROOT)/share/$${manual#*:}"; \
	    install -d "$${file%/*}" && $(BUILD)/ggkit manual $${manual%:*} > "$$file" || exit; done
	install -m 644 README.md LICENSE "$(ROOT)/share/doc/ggkit"
	for folder in docs spec examples; do install -m 644 $$folder/* "$(ROOT)/share/doc/ggkit/$$folder" || exit; done
install: RPATH = -Wl,-rpath,$${prefix}/lib

uninstall:
	rm -f "$(ROOT)/bin/ggkit" "$(ROOT)/lib/libggkit."* "$(ROOT)/lib/pkgconfig/ggkit.pc" \
	    $(foreach f,$(wildcard include/*.h) $(foreach m,$(MANUALS),share/$(lastword $(subst :, ,$m))),"$(ROOT)/$f")
	rm -rf "$(ROOT)/lib/ggkit" "$(ROOT)/share/doc/ggkit"

dist:
	@mkdir -p $(BUILD)
	git archive --prefix=ggkit-$(VERSION)/ -o $(BUILD)/ggkit-$(VERSION).tar.gz HEAD

deb: all
	rm -rf $(BUILD)/deb
	$(MAKE) install PREFIX=/usr DESTDIR=$(BUILD)/deb
	packaging/deb $(BUILD)/deb $(VERSION) $(BUILD)

# ---- Tests

UNIT_TESTS := $(patsubst tests/unit/%.c,$(BUILD)/tests/%,$(wildcard tests/unit/*.c))

$(UNIT_TESTS): $(BUILD)/tests/%: $(BUILD)/obj/tests/unit/%.o $(LIBRARIES)
	@mkdir -p $(@D)
	$(LINK) $^ $(call packages,libs,cmocka) $(TOOLS_LIBS) -o $@

$(BUILD)/tests/fuzz-replay: $(addprefix $(BUILD)/obj/tests/fuzz/,replay.o targets.o serve.o) $(PARSER_OBJECTS) $(LIBRARIES)
	@mkdir -p $(@D)
	$(LINK) $^ $(TOOLS_LIBS) -o $@

$(BUILD)/tests/faults.so: tests/mocks/faults.c
	@mkdir -p $(@D)
	$(CC) $(GK_CPPFLAGS) -std=c11 -O1 -fPIC $(WARNINGS) -Wno-missing-prototypes -shared $< -ldl -o $@

# A stand-in for a GPU; and proof that a program which only runs models needs none of the tools.
$(BUILD)/tests/mock_gpu.so: $(BUILD)/obj/tests/mocks/mock_gpu.o $(RUN_LIB) $(FORMAT_LIB)
	@mkdir -p $(@D)
	$(LINK) -shared $^ $(RUN_LIBS) -o $@

$(BUILD)/tests/runtime_alone: $(BUILD)/obj/tests/unit/test_runtime.o $(RUN_LIB) $(FORMAT_LIB)
	@mkdir -p $(@D)
	$(LINK) $^ $(call packages,libs,cmocka) $(RUN_LIBS) -o $@

test-programs: $(BUILD)/tests/mock_gpu.so $(BUILD)/tests/runtime_alone
test-programs: $(BUILD)/tests/fuzz-replay $(if $(MACOS)$(SANITIZE),,$(BUILD)/tests/faults.so)
test-programs: program vulkan $(UNIT_TESTS) $(BUILD)/libggkit.a $(BUILD)/libggkit.so

test: test-programs
	GGKIT_BUILD=$(BUILD) $(PYTHON) -m pytest -n $(CORES) $(TESTS)

# ---- Benchmarks

$(BUILD)/ceiling: $(BUILD)/obj/bench/ceiling.o $(RUN_LIB) $(FORMAT_LIB)
	$(LINK) $^ $(RUN_LIBS) -o $@

program: $(BUILD)/rekey
$(BUILD)/rekey: $(BUILD)/obj/bench/rekey.o $(FORMAT_LIB)
	$(LINK) $^ $(FORMAT_LIBS) -o $@

# make bench BENCH="--llama DIR --ik DIR"; BENCH=--help lists the options.
bench: all $(BUILD)/ceiling
	GGKIT_BUILD=$(BUILD) $(PYTHON) bench/inference.py $(BENCH)

# ---- Fuzzing: make fuzz FUZZ="--seconds 60 gguf model"

FUZZ_BUILD := BUILD=build-fuzz CC="$(CLANG)" SANITIZE=address,undefined,fuzzer-no-link CFLAGS="-O1 -g1" \
              CPPFLAGS=-DSMALL_CODE=

# The kernels' branches say nothing about the input, and counting them takes minutes to compile.
$(BUILD)/obj/runtime/cpu/isa_%.o: FILE_CFLAGS += $(if $(findstring fuzzer,$(SANITIZE)),-fno-sanitize=fuzzer-no-link)

$(BUILD)/fuzzer: $(addprefix $(BUILD)/obj/tests/fuzz/,fuzzer.o targets.o serve.o) $(PARSER_OBJECTS) $(LIBRARIES)
	$(LINK) -fsanitize=fuzzer -Wl,--wrap=mmap64,--wrap=munmap $^ $(TOOLS_LIBS) -o $@

fuzz:
	$(MAKE) $(FUZZ_BUILD) build-fuzz/fuzzer
	PYTHONPATH=tests:tests/support $(PYTHON) -m fuzz.run build-fuzz $(FUZZ)

# ---- Checks

FILES ?= $(shell git ls-files '*.c')
# With a bound on the analyzer's search, for time; and the widest instruction set, so that every kernel parses.
tidy: $(BUILD)/obj/serve/page.inc
	printf '%s\n' $(FILES) | xargs -P $(CORES) -I{} clang-tidy --quiet {} -- $(GK_CPPFLAGS) -I$(BUILD) -std=c11 \
	    -Xclang -analyzer-config -Xclang max-nodes=50000 \
	    $(if $(filter x86_64% amd64%,$(MACHINE)),-march=sapphirerapids -DSMALL_CODE=)

lint: style tidy

style:
	git ls-files '*.[ch]' '*.cu' '*.cuh' '*.cpp' | xargs clang-format --dry-run --Werror
	ruff check . && ruff format --check .
	mypy bench

clean:
	rm -rf $(BUILD)

.PHONY: all help deps demo install uninstall dist deb program vulkan cuda cuda-spills cuda-host gpu-bundle gpu-check \
        test test-programs bench fuzz tidy style lint clean FORCE
.DELETE_ON_ERROR:
.SECONDARY:
-include $(shell find $(BUILD) -type f -name '*.d' 2>/dev/null)
