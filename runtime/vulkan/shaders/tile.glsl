/* Which jobs and rows a workgroup of matmul has. */

layout(binding = 1) readonly buffer Inputs { uvec4 inputs[]; }; /* From prepare.comp. */
layout(binding = 4) readonly buffer Schedule { uint schedule[]; };

uint matrix, first_job, job_count, first_row;

/* Chooses the row that this thread decodes. False if the workgroup has nothing to do. */
bool find_tile(uint rows, uint own_row) {
    uint tile = gl_WorkGroupID.x;
    matrix = 0;
    first_job = tile * args.tile_jobs;
    job_count = min(args.tile_jobs, args.tokens - first_job);
    if (args.stack != GK_VK_NO_STACK) {
        matrix = schedule[3 * tile];
        first_job = schedule[3 * tile + 1];
        job_count = schedule[3 * tile + 2];
    }
    first_row = args.first_panel * GK_VK_PANEL + gl_WorkGroupID.y * rows;
    int panel = int(matrix * args.matrix_panels + first_row / GK_VK_PANEL - args.first_bound);
    choose_row(uint(clamp(panel + int(own_row / GK_VK_PANEL), 0, int(args.bound) - 1)), own_row);
    return job_count > 0 && panel < int(args.bound) && panel + int(rows / GK_VK_PANEL) > 0;
}

/* Where a job's inputs and outputs begin. Past the tile's end, the last job stands in. */
uvec2 places_of(uint index) {
    uint job = first_job + min(index, job_count - 1);
    if (args.stack != GK_VK_NO_STACK)
        job = schedule[3 * args.tiles + job];
    uint token = job & 0xffff, use = job >> 16;
    return uvec2(token * args.prepared_stride + use * args.prepared_use_stride, output_of(token, use));
}
