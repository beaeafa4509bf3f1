/* Chat templates for models that came without one, as tokenizer.chat_template would hold them. */
#ifndef GK_MODEL_CHAT_TEMPLATES_H
#define GK_MODEL_CHAT_TEMPLATES_H

#define GK_CHAT_TEMPLATE_NAMES "chatml, llama2, alpaca, vicuna, zephyr"

/* The Jinja text of the template with this name, in any letter case; NULL if there is none. */
const char *gk_chat_template_named(const char *name);

#endif
