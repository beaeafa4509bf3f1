# A weak reference does not pull a member out of an archive.
LINK += $(if $(shell grep -ls 'gk_backend gk_cpu_backend =' runtime/cpu/*.c),-u gk_cpu_backend)
