/* Attention for devices with 256 threads and 32 KiB of shared memory. */
#version 450
#include "interface.h"

const uint MOST_THREADS = 256;
#include "attend.glsl"
