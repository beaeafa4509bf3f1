/* What the longer jobs have found or done, for people and as JSON. An int is the exit status. */
#ifndef GK_CLI_REPORT_H
#define GK_CLI_REPORT_H

#include "api/inspect.h"
#include "api/migrate.h"
#include "api/quantize.h"
#include "cli/cli.h"

/* `width` is that of gk_value_describe. */
int cli_inspect_print_text(const gk_inspection *found, size_t width);
int cli_inspect_print_json(const gk_inspection *found);

/* `output` is NULL if there is none. */
void cli_migrate_print(const gk_migration *migration, const char *output, bool dry_run);
void cli_migrate_json(json_object *json, const gk_migration *migration, const char *output, bool dry_run);

int cli_report_quantized(const gk_plan *plan, const gk_quantize_job *job, const gk_quantized *result, bool json);

/* A gk_quantize_set's report: a line, or an item of `list` if that is a JSON array and not NULL. */
void cli_report_member(void *list, const gk_set_member *member, const gk_plan *plan, const gk_quantize_job *job,
                       const gk_quantized *result);

/* Lists how the metadata and tensors of each later plan differ from the first's. */
int cli_compare_files(const cli_args *args, gk_plan *const *plans, int count);

#endif
