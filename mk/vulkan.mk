# ---- The Vulkan plug-in. `make VULKAN=` leaves it out.

GLSLC ?= glslc
VULKAN_LIBS := $(call packages,libs,vulkan)
VULKAN := $(and $(VULKAN_LIBS),$(shell command -v $(GLSLC)))
VULKAN_OBJECTS := $(call objects,runtime/vulkan)
SHADER_CODE := $(patsubst %.comp,$(BUILD)/obj/%.inc,$(wildcard runtime/vulkan/shaders/*.comp))

$(BUILD)/obj/%.inc: %.comp $(wildcard runtime/vulkan/shaders/*.glsl) runtime/vulkan/shaders/interface.h
	@mkdir -p $(@D)
	$(GLSLC) --target-env=vulkan1.1 -O -Werror -mfmt=c $< -o $@

$(BUILD)/ggkit-shaders.h: $(SHADER_CODE)
	for f in $^; do echo "static const uint32_t $$(basename $$f .inc)_code[] = $$(cat $$f);"; done > $@

$(BUILD)/obj/runtime/vulkan/kernels.o: $(BUILD)/ggkit-shaders.h
tidy: $(if $(VULKAN),$(BUILD)/ggkit-shaders.h)
$(VULKAN_OBJECTS): FILE_CFLAGS = -I$(BUILD) $(call packages,cflags,vulkan)

# The format library's public functions stay hidden, so that the plug-in exports one symbol.
$(BUILD)/ggkit-vulkan.so: $(VULKAN_OBJECTS) $(FORMAT_LIB)
	$(LINK) -shared $^ $(VULKAN_LIBS) $(FORMAT_LIBS) -o $@ \
	    $(if $(MACOS),-Xlinker -exported_symbol -Xlinker _gk_plugin_backend,-Xlinker --exclude-libs=ALL)

$(BUILD)/tests/vulkan-spy.so: tests/vulkan_spy.c
	@mkdir -p $(@D)
	$(CC) $(GK_CPPFLAGS) $(call packages,cflags,vulkan) -std=c11 -O1 -fPIC $(WARNINGS) -shared $< -ldl -o $@

test-programs: $(if $(MACOS),,$(if $(VULKAN),$(BUILD)/tests/vulkan-spy.so))

all: vulkan
vulkan: $(if $(VULKAN),$(BUILD)/ggkit-vulkan.so)
	@echo "Vulkan plug-in: $(if $(VULKAN),built,not built (it needs glslc and the Vulkan loader's headers))"

.PHONY: vulkan
