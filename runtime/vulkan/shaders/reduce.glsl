/* Combining a value from every thread of a workgroup whose size is a multiple of 16. All must call together. */

shared float reduced[GK_VK_MAX_THREADS], reduced_twice[16];

float reduce(float value, bool takes_max) {
    uint thread = gl_LocalInvocationID.x;
    reduced[thread] = value;
    barrier();
    if (thread < 16) {
        for (uint i = 16; i < THREADS; i += 16)
            value = takes_max ? max(value, reduced[thread + i]) : value + reduced[thread + i];
        reduced_twice[thread] = value;
    }
    barrier();
    value = reduced_twice[0];
    for (uint i = 1; i < 16; i++)
        value = takes_max ? max(value, reduced_twice[i]) : value + reduced_twice[i];
    return value;
}

float workgroup_sum(float value) {
    return reduce(value, false);
}

float workgroup_max(float value) {
    return reduce(value, true);
}
