#include "runtime/rewind.h"

#include <stdlib.h>

enum { NEAREST_SNAPSHOT = 32 }; /* A shorter start is quick to evaluate again. */
enum { FOR_DRAFTS = GK_SNAPSHOTS - 1 };

gk_rewind gk_rewind_create(const gk_model *model, void *const *sessions, const gk_capacity *capacity) {
    gk_rewind rewind = {.model = model, .sessions = sessions};
    for (const gk_step *step = model->program.steps; step < model->program.steps + model->program.step_count; step++) {
        gk_state state = gk_step_state(step, capacity);
        rewind.recurrent |= state.kind == GK_STATE_RECURRENT;
        if (state.kind == GK_STATE_RING) {
            rewind.ring = rewind.ring ? GK_MIN(rewind.ring, (int)state.length) : (int)state.length;
            rewind.window = GK_MAX(rewind.window, step->attend.window);
        }
    }
    return rewind;
}

void gk_rewind_free(gk_rewind *rewind) {
    for (int i = 0; i < GK_SNAPSHOTS; i++)
        free(rewind->snapshots[i].data);
}

void gk_rewind_advance(gk_rewind *rewind, int end) {
    rewind->position = end;
    rewind->oldest = rewind->ring ? GK_MAX(rewind->oldest, end - rewind->ring) : 0;
}

void gk_rewind_truncate(gk_rewind *rewind, int count) {
    for (int i = 0; i < GK_SNAPSHOTS; i++)
        if (rewind->snapshots[i].position > count)
            rewind->snapshots[i].position = 0;
    if (count < rewind->position)
        rewind->position = rewind->recurrent || GK_MAX(count - rewind->window + 1, 0) < rewind->oldest ? -1 : count;
}

/* Copies the sessions' states to `saved`, or from it if `restoring`, and returns their size. */
static size_t copy_states(const gk_rewind *rewind, char *saved, bool restoring) {
    size_t size = 0;
    for (int i = 0; i < rewind->model->piece_count; i++) {
        const gk_backend *backend = rewind->model->pieces[i].target.backend;
        if (restoring && backend->restore)
            backend->restore(rewind->sessions[i], saved + size);
        size += backend->save ? backend->save(rewind->sessions[i], saved && !restoring ? saved + size : NULL) : 0;
    }
    return size;
}

int gk_rewind_resume(gk_rewind *rewind) {
    if (rewind->position >= 0)
        return rewind->position;
    gk_snapshot nearest = {0};
    for (int i = 0; i < GK_SNAPSHOTS; i++)
        nearest = rewind->snapshots[i].position > nearest.position ? rewind->snapshots[i] : nearest;
    if (nearest.position)
        copy_states(rewind, nearest.data, true);
    rewind->oldest = nearest.oldest;
    return rewind->position = nearest.position;
}

bool gk_rewind_wants(const gk_rewind *rewind, int position) {
    for (int i = 0; i < FOR_DRAFTS; i++)
        if (rewind->snapshots[i].position == position)
            return false;
    return rewind->recurrent ? position >= NEAREST_SNAPSHOT : rewind->ring && position >= rewind->window;
}

static void save_in(gk_rewind *rewind, gk_snapshot *snapshot) {
    snapshot->data = snapshot->data ? snapshot->data : malloc(GK_MAX(copy_states(rewind, NULL, false), 1));
    if (!snapshot->data)
        return;
    copy_states(rewind, snapshot->data, false);
    snapshot->position = rewind->position;
    snapshot->oldest = rewind->oldest;
}

void gk_rewind_save(gk_rewind *rewind) {
    gk_snapshot *oldest = rewind->snapshots;
    for (int i = 1; i < FOR_DRAFTS; i++)
        oldest = rewind->snapshots[i].position < oldest->position ? &rewind->snapshots[i] : oldest;
    save_in(rewind, oldest);
}

void gk_rewind_save_for_draft(gk_rewind *rewind) {
    if (rewind->recurrent)
        save_in(rewind, &rewind->snapshots[FOR_DRAFTS]);
}
