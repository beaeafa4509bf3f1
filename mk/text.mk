# ---- The examples, and the programs through which tests reach the sampler and the template engine

EXAMPLES    := $(patsubst %.c,$(BUILD)/%,$(wildcard examples/*.c))
TEXT_PROBES := $(patsubst %.c,$(BUILD)/%,$(wildcard tests/text/*.c))

# Each links only the libraries that it needs, which shows that generating takes none of the tools' code.
$(BUILD)/examples/metadata: $(FORMAT_LIB)
$(BUILD)/examples/simple $(TEXT_PROBES): $(RUN_LIB) $(FORMAT_LIB)
$(BUILD)/examples/upgrade: $(LIBRARIES)
$(EXAMPLES) $(TEXT_PROBES): $(BUILD)/%: $(BUILD)/obj/%.o
	@mkdir -p $(@D)
	$(LINK) $^ $(if $(filter $(TOOLS_LIB),$^),$(TOOLS_LIBS),$(RUN_LIBS)) -o $@

all: $(EXAMPLES)
test-programs: $(TEXT_PROBES)
