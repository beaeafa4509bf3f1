# One non-recursive Makefile. `make help` lists the targets.

BUILD  ?= build
CFLAGS ?= -O2 -g
CLANG  ?= clang
OPENMP ?= -fopenmp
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
	@echo "make             build $(BUILD)/ggkit, the examples and any GPU plug-ins"
	@echo "make demo        upgrade an old file, inspect it and generate from it"
	@echo "make test        run the tests (TESTS=... passes arguments to pytest)"
	@echo "make lint        check formatting and run the linters"
	@echo "make bench       measure speed against peers (BENCH=--help)"
	@echo "make gpu-check   check and time the back ends on a real GPU"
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
$(LIBRARIES) $(BUILD)/libggkit.a:
	@rm -f $@
	$(AR) rcs $@ $^

$(BUILD)/ggkit: $(CLI_OBJECTS) $(LIBRARIES)
	$(LINK) $^ $(CLI_LIBS) -o $@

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

# ---- Installing

ROOT := $(DESTDIR)$(PREFIX)
MANUALS := man:man/man1/ggkit.1 bash:bash-completion/completions/ggkit zsh:zsh/site-functions/_ggkit \
           fish:fish/vendor_completions.d/ggkit.fish

install: all $(BUILD)/libggkit.a $(BUILD)/libggkit.so
	install -d $(foreach d,bin include lib/ggkit lib/pkgconfig $(addprefix share/doc/ggkit/,docs spec examples),"$(ROOT)/$d")
	install $(BUILD)/ggkit "$(ROOT)/bin"
	install -m 644 include/*.h "$(ROOT)/include"
	install -m 644 $(BUILD)/libggkit.a "$(ROOT)/lib"
	install $(BUILD)/libggkit.so "$(ROOT)/lib/libggkit.so.$(VERSION)"
	ln -sf libggkit.so.$(VERSION) "$(ROOT)/lib/$(SONAME)"
	ln -sf $(SONAME) "$(ROOT)/lib/libggkit.so"
	for plugin in $(BUILD)/ggkit-*.so; do test ! -e $$plugin || install $$plugin "$(ROOT)/lib/ggkit" || exit; done
	sed -e 's|@PREFIX@|$(PREFIX)|; s|@VERSION@|$(VERSION)|; s|@PRIVATE_LIBS@|$(TOOLS_LIBS) -pthread $(OPENMP)|' \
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

$(BUILD)/tests/fuzz-replay: $(addprefix $(BUILD)/obj/tests/fuzz/,replay.o targets.o) $(LIBRARIES)
	@mkdir -p $(@D)
	$(LINK) $^ $(TOOLS_LIBS) -o $@

$(BUILD)/tests/faults.so: tests/faults.c
	@mkdir -p $(@D)
	$(CC) $(GK_CPPFLAGS) -std=c11 -O1 -fPIC $(WARNINGS) -Wno-missing-prototypes -shared $< -ldl -o $@

test-programs: $(BUILD)/tests/fuzz-replay $(if $(MACOS)$(SANITIZE),,$(BUILD)/tests/faults.so)
test-programs: all $(UNIT_TESTS) $(BUILD)/libggkit.a $(BUILD)/libggkit.so

test: test-programs
	GGKIT_BUILD=$(BUILD) $(PYTHON) -m pytest -n $(CORES) $(TESTS)

# ---- Fuzzing: make fuzz FUZZ="--seconds 60 gguf model"

FUZZ_BUILD := BUILD=build-fuzz CC="$(CLANG)" OPENMP= SANITIZE=address,undefined,fuzzer-no-link CFLAGS="-O1 -g1" \
              CPPFLAGS=-DSMALL_CODE=

# The kernels' branches say nothing about the input, and counting them takes minutes to compile.
$(BUILD)/obj/runtime/cpu/isa_%.o: FILE_CFLAGS += $(if $(findstring fuzzer,$(SANITIZE)),-fno-sanitize=fuzzer-no-link)

$(BUILD)/fuzzer: $(addprefix $(BUILD)/obj/tests/fuzz/,fuzzer.o targets.o) $(LIBRARIES)
	$(LINK) -fsanitize=fuzzer -Wl,--wrap=mmap64,--wrap=munmap $^ $(TOOLS_LIBS) -o $@

fuzz:
	$(MAKE) $(FUZZ_BUILD) build-fuzz/fuzzer
	PYTHONPATH=tests $(PYTHON) -m fuzz.run build-fuzz $(FUZZ)

# ---- Checks

FILES ?= $(shell git ls-files '*.c')
tidy:
	printf '%s\n' $(FILES) | xargs -P $(CORES) -I{} clang-tidy --quiet {} -- $(GK_CPPFLAGS) -I$(BUILD) -std=c11

lint: tidy
	git ls-files '*.[ch]' '*.cu' '*.cuh' '*.cpp' | xargs clang-format --dry-run --Werror
	ruff check . && ruff format --check .
	mypy bench

clean:
	rm -rf $(BUILD)

.PHONY: all help deps demo install uninstall dist deb test test-programs fuzz tidy lint clean FORCE
.DELETE_ON_ERROR:
.SECONDARY:
-include $(shell find $(BUILD) -name '*.d' 2>/dev/null)
