/* The general.* keys that say what a model is, who made it and under which licence. */
#ifndef GK_CONVERT_ABOUT_H
#define GK_CONVERT_ABOUT_H

#include "format/plan.h"

/* Takes them from the folder's model card. A card that cannot be read gets a note, since the model is sound. */
gk_status gk_about_from_card(gk_plan *plan, const char *folder, gk_error *err);

/* Takes them from a JSON file of keys and values, where null removes a key. */
gk_status gk_about_from_file(gk_plan *plan, const char *path, gk_error *err);

/* Records one base model, by its ORG/REPO, unless the plan names some already. */
void gk_about_base(gk_plan *plan, gk_str id);

#endif
