# Downloads are checked against the hub's SHA-256 and SHA-1.
CLI_LIBS += $(call packages,libs,libcrypto)
GK_CPPFLAGS += $(patsubst -I%,-isystem %,$(call packages,cflags,libcrypto))
