/* The tiled product for phones, and devices with little shared memory. */
#version 450
#include "interface.h"

const uint SQUARE = 4;
#include "matmul.glsl"
