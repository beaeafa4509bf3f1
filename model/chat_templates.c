/* The built-in chat templates. They are stored in files that other programs read, so they keep to plain Jinja. Each
 * takes an optional system message first. */
#include "model/chat_templates.h"

#include <strings.h>

#include "base/error.h"

/* Sets `system`, and `turns` to the other messages. */
#define SYSTEM_OR(fallback)                                                                                            \
    "{% set given = messages[0].role == 'system' %}"                                                                   \
    "{% set system = messages[0].content if given else '" fallback "' %}"                                              \
    "{% set turns = messages[1:] if given else messages %}"

#define ALPACA_SYSTEM                                                                                                  \
    "Below is an instruction that describes a task. Write a response that appropriately completes the request."
#define VICUNA_SYSTEM                                                                                                  \
    "A chat between a curious user and an artificial intelligence assistant. "                                         \
    "The assistant gives helpful, detailed, and polite answers to the user\\'s questions."

/* clang-format off */
static const struct {
    const char *name, *text;
} templates[] = {
    {"chatml",
     "{% for turn in messages %}{{ '<|im_start|>' + turn.role + '\\n' + turn.content + '<|im_end|>\\n' }}{% endfor %}"
     "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"},
    {"llama2",
     SYSTEM_OR("")
     "{% for turn in turns %}"
         "{% if turn.role == 'user' %}"
             "{{ bos_token + '[INST] ' }}"
             "{% if loop.first and system %}{{ '<<SYS>>\\n' + system + '\\n<</SYS>>\\n\\n' }}{% endif %}"
             "{{ turn.content | trim }} [/INST]"
         "{% else %} {{ turn.content | trim }} {{ eos_token }}{% endif %}"
     "{% endfor %}"},
    {"alpaca",
     SYSTEM_OR(ALPACA_SYSTEM)
     "{{ system + '\\n\\n' }}"
     "{% for turn in turns %}"
         "{{ '### Instruction:\\n' if turn.role == 'user' else '### Response:\\n' }}{{ turn.content | trim }}{{ '\\n\\n' }}"
     "{% endfor %}"
     "{% if add_generation_prompt %}{{ '### Response:\\n' }}{% endif %}"},
    {"vicuna",
     SYSTEM_OR(VICUNA_SYSTEM)
     "{{ system }} "
     "{% for turn in turns %}"
         "{% if turn.role == 'user' %}USER: {{ turn.content | trim }} "
         "{% else %}ASSISTANT: {{ turn.content | trim }}{{ eos_token }}{% endif %}"
     "{% endfor %}"
     "{% if add_generation_prompt %}ASSISTANT:{% endif %}"},
    {"zephyr",
     "{% for turn in messages %}{{ '<|' + turn.role + '|>\\n' + turn.content + eos_token + '\\n' }}{% endfor %}"
     "{% if add_generation_prompt %}{{ '<|assistant|>\\n' }}{% endif %}"},
};
/* clang-format on */

const char *gk_chat_template_named(const char *name) {
    for (size_t i = 0; i < GK_COUNT(templates); i++)
        if (strcasecmp(name, templates[i].name) == 0)
            return templates[i].text;
    return NULL;
}
