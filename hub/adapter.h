/* Finding the base model of a PEFT adapter. */
#ifndef GK_HUB_ADAPTER_H
#define GK_HUB_ADAPTER_H

#include "hub/client.h"

/* Converts the adapter at `path`. Its base is options.base, or else the one that its config names. Of a checkpoint on
 * the hub, no weights are fetched. */
gk_status gk_hub_open_adapter(gk_client *client, const char *path, gk_convert_options options, gk_plan **out,
                              gk_error *err);

#endif
