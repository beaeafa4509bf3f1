/* Seeded random numbers (SplitMix64), the same on every machine. The state is any number. */
#ifndef GK_BASE_RANDOM_H
#define GK_BASE_RANDOM_H

#include <stdint.h>

static inline uint32_t gk_random(uint64_t *state) {
    uint64_t z = *state += 0x9e3779b97f4a7c15;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
    z = (z ^ z >> 27) * 0x94d049bb133111eb;
    return (uint32_t)((z ^ z >> 31) >> 32);
}

static inline float gk_random_between(uint64_t *state, float low, float high) {
    return low + (high - low) * (float)(gk_random(state) >> 8) * 0x1p-24f;
}

#endif
