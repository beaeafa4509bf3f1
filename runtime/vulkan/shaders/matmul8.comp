/* The tiled product for devices with registers and shared memory to spare. */
#version 450
#include "interface.h"

const uint SQUARE = 8;
#include "matmul.glsl"
