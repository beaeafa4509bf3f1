/* Combining a value from every thread of a workgroup whose size is a power of two. All threads must call together. */

shared float reduced[GK_VK_MAX_THREADS];

float reduce(float value, bool takes_max) {
    uint thread = gl_LocalInvocationID.x;
    reduced[thread] = value;
    barrier();
    [[dont_unroll]] for (uint apart = gl_WorkGroupSize.x / 2; apart > 0; apart /= 2) {
        if (thread < apart) {
            float other = reduced[thread + apart];
            value = takes_max ? max(value, other) : value + other;
            reduced[thread] = value;
        }
        barrier();
    }
    value = reduced[0];
    barrier();
    return value;
}

float workgroup_sum(float value) {
    return reduce(value, false);
}

float workgroup_max(float value) {
    return reduce(value, true);
}
