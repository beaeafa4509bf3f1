/* Attention within the least that Vulkan promises. */
#version 450
#include "interface.h"

const uint MOST_THREADS = 128;
#include "attend.glsl"
