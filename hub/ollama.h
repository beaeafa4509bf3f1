/* Models in Ollama's local store, which is only ever read. */
#ifndef GK_HUB_OLLAMA_H
#define GK_HUB_OLLAMA_H

#include "hub/client.h"

/* The blob that holds the weights of ollama:[[HOST/]NAMESPACE/]MODEL[:TAG]. Each other layer that changes Ollama's
 * answers gets a note. */
gk_status gk_ollama_find(gk_client *client, const char *name, const char **path, gk_error *err);

#endif
