/* Finding the settings that a file does not store, by how well the model predicts a passage under each. */
#ifndef GK_CALIBRATE_TRIAL_H
#define GK_CALIBRATE_TRIAL_H

#include "migrate/migration.h"

/* If the migration leaves a choice open and its options allow, tries the model and plans it again with the result. At
 * most `budget` tokens are evaluated; 0 stands for 1,024, or more for a small model. Free migration->plan either way.
 */
gk_status gk_migration_try(gk_migration *migration, int budget, gk_error *err);

#endif
