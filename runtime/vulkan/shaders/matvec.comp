/* The product for a few tokens, in F32. */
#version 450
#include "interface.h"

const uint ROOM = GK_VK_MATVEC_ROOM;
#include "matvec.glsl"
