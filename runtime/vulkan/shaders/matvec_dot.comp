/* The product for a few tokens, on a device that multiplies four pairs of bytes at once. */
#version 450
#extension GL_EXT_spirv_intrinsics : require
#include "interface.h"

/* OpSDot, spelled out for compilers that are older than GL_EXT_integer_dot_product. */
spirv_instruction(extensions = ["SPV_KHR_integer_dot_product"], capabilities = [6018, 6019], id = 4450)
int dot_words(uint a, uint b, spirv_literal int format);

#define HAS_DOT
const uint ROOM = GK_VK_MATVEC_DOT_ROOM;
#include "matvec.glsl"
