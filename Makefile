# One non-recursive Makefile. `make help` lists the targets.

BUILD  ?= build
CFLAGS ?= -O2 -g
OPENMP ?= -fopenmp
PYTHON ?= $(firstword $(foreach p,python3 /usr/bin/python3,$(shell $p -c 'import pytest, numpy, jinja2' 2>/dev/null && echo $p)) python3)

# ---- Flags

packages = $(shell pkg-config --$1 $2 2>/dev/null)
RUN_PACKAGES   := libpcre2-8 libutf8proc
TOOLS_PACKAGES := json-c minizip zlib libpcre2-8
CLI_PACKAGES   := libcurl libedit

WARNINGS := -Wall -Wextra -Wshadow -Wvla -Wformat=2 -Wstrict-prototypes -Wmissing-prototypes -Wundef \
            -Wno-missing-field-initializers $(if $(OPENMP),,-Wno-unknown-pragmas) $(if $(WERROR),-Werror)
GK_CPPFLAGS := -I. -Iinclude -D_GNU_SOURCE -D_FILE_OFFSET_BITS=64 \
               $(patsubst -I%,-isystem %,$(call packages,cflags,$(RUN_PACKAGES) $(TOOLS_PACKAGES) $(CLI_PACKAGES)))
# No fused multiply-add unless written out, so that files come out the same on every machine.
GK_CFLAGS := -std=c11 -fPIC -fvisibility=hidden -ffp-contract=off -fno-math-errno -pthread $(OPENMP) $(WARNINGS)
SANITIZE_FLAGS := $(if $(SANITIZE),-fsanitize=$(SANITIZE) -fno-sanitize-recover=all -fno-omit-frame-pointer)
COMPILE = $(CC) $(GK_CPPFLAGS) $(CPPFLAGS) $(GK_CFLAGS) $(SANITIZE_FLAGS) $(CFLAGS) $(FILE_CFLAGS)
LINK    = $(CC) -pthread $(OPENMP) $(SANITIZE_FLAGS) $(CFLAGS) $(LDFLAGS)
FORMAT_LIBS := $(call packages,libs,libutf8proc) -lm
RUN_LIBS   := $(call packages,libs,$(RUN_PACKAGES)) -ldl -lm
TOOLS_LIBS := $(call packages,libs,$(TOOLS_PACKAGES)) $(RUN_LIBS)
CLI_LIBS   := $(call packages,libs,$(CLI_PACKAGES)) $(TOOLS_LIBS)

# Plain loops over weights, which -O2 leaves scalar.
$(BUILD)/obj/format/decode.o $(BUILD)/obj/format/adapters.o $(BUILD)/obj/tools/scan.o: FILE_CFLAGS := -O3

# ---- Libraries and the program

objects = $(patsubst %.c,$(BUILD)/obj/%.o,$(wildcard $(addsuffix /*.c,$1)))
FORMAT_OBJECTS := $(call objects,base format)
RUN_OBJECTS    := $(call objects,runtime runtime/text runtime/cpu)
TOOLS_OBJECTS  := $(call objects,format/legacy migrate convert quantize measure tools)
CLI_OBJECTS    := $(call objects,cli)
FORMAT_LIB := $(BUILD)/libggkit-format.a
RUN_LIB    := $(BUILD)/libggkit-run.a
TOOLS_LIB  := $(BUILD)/libggkit-tools.a
LIBRARIES  := $(TOOLS_LIB) $(RUN_LIB) $(FORMAT_LIB)

all: $(BUILD)/ggkit

-include $(wildcard mk/*.mk)

$(BUILD)/obj/%.o: %.c
	@mkdir -p $(@D)
	$(COMPILE) -MMD -MP -c $< -o $@

$(FORMAT_LIB): $(FORMAT_OBJECTS)
$(RUN_LIB): $(RUN_OBJECTS)
$(TOOLS_LIB): $(TOOLS_OBJECTS)
$(LIBRARIES):
	@rm -f $@
	$(AR) rcs $@ $^

$(BUILD)/ggkit: $(CLI_OBJECTS) $(LIBRARIES)
	$(LINK) $^ $(CLI_LIBS) -o $@

# ---- Tests

UNIT_TESTS := $(patsubst tests/unit/%.c,$(BUILD)/tests/%,$(wildcard tests/unit/*.c))

$(UNIT_TESTS): $(BUILD)/tests/%: $(BUILD)/obj/tests/unit/%.o $(LIBRARIES)
	@mkdir -p $(@D)
	$(LINK) $^ $(call packages,libs,cmocka) $(TOOLS_LIBS) -o $@

test-programs: all $(UNIT_TESTS)

test: test-programs
	GGKIT_BUILD=$(BUILD) $(PYTHON) -m pytest $(TESTS)

# ---- Checks

FILES ?= $(shell git ls-files '*.c')
tidy:
	printf '%s\n' $(FILES) | xargs -P "$$(nproc)" -I{} clang-tidy --quiet {} -- $(GK_CPPFLAGS) -I$(BUILD) -std=c11

clean:
	rm -rf $(BUILD)

.PHONY: all test test-programs tidy clean
.DELETE_ON_ERROR:
.SECONDARY:
-include $(shell find $(BUILD) -name '*.d' 2>/dev/null)
