/* What becomes of the options in a llama.cpp command line that ggkit does not have. */
#include "cli/options.h"

/* The text is the same without these, so the command still runs. `help` is the note to print, if any. */
const cli_option cli_ignored_table[] = {
    {"--mmap --warmup --no-warmup --simple-io --jinja --context-shift --display-prompt --perf --no-perf "
     "--log-disable --no-penalize-nl --spec-default"},
    {"-fa --flash-attn -fit --fit -nr --no-repack -nkvo --no-kv-offload --memory-f32 --low-vram -mmq --mul-mat-q "
     "-nommq --no-mul-mat-q",
     CLI_FLAG, NULL, "ggkit chooses its own kernels and cache"},
    {"--draft-min --draft-n-min --draft-p-min --spec-draft-n-min --spec-draft-p-min", CLI_TEXT, "VALUE",
     "a draft is as long as is likely to pay"},
    {"--spec-type -lcs --lookup-cache-static -lcd --lookup-cache-dynamic", CLI_TEXT, "VALUE",
     "drafts come from earlier text, unless --model-draft or --no-draft is given"},
    {"-ngld --gpu-layers-draft --n-gpu-layers-draft --spec-draft-ngl -devd --device-draft --spec-draft-device "
     "-td --threads-draft --spec-draft-threads -tbd --threads-batch-draft --spec-draft-threads-batch "
     "-cd --ctx-size-draft -ctkd --cache-type-k-draft --spec-draft-type-k -ctvd --cache-type-v-draft "
     "--spec-draft-type-v",
     CLI_TEXT, "VALUE", "a draft model runs on the CPU, with the model's threads and context and an f16 cache"},
    {"-tb --threads-batch", CLI_INT, "N", "-t sets the threads for prompts too"},
    {"-ub --ubatch-size", CLI_INT, "N", "-b sets the only batch size"},
    {"--numa --prio --poll -C --cpu-mask", CLI_TEXT, "VALUE", "place ggkit with taskset, numactl or nice"},
    {"-mg --main-gpu -sm --split-mode -ts --tensor-split", CLI_TEXT, "VALUE", "a model runs on one GPU; see --device"},
    {"--no-webui --webui --no-ui --ui --slots --no-slots --props", CLI_FLAG, NULL, "a server's routes are fixed"},
    {"-kvu --kv-unified --swa-full --cache-prompt", CLI_FLAG, NULL,
     "each context has a cache of its own, which is reused"},
    {"--cache-reuse -cram --cache-ram -sps --slot-prompt-similarity -dt --defrag-thold", CLI_TEXT, "VALUE",
     "each context has a cache of its own, which is reused"},
    {"--threads-http", CLI_INT, "N", "each connection has a thread; see --max-connections"},
    {"-gqa --gqa -eps --rms-norm-eps", CLI_TEXT, "VALUE", "a GGUF file states it"},
    {0},
};

/* These would change the result. `help` says what to do. */
const cli_option cli_lacking_table[] = {
    {"--lora --lora-scaled", .help = "merge the adapter first with `ggkit quantize --lora`"},
    {"--lora-base", .help = "an adapter is applied beside the weights, so it needs no F16 base; leave it out"},
    {"--override-kv", .help = "change the key with `ggkit edit --set`"},
    {"--check-tensors", .help = "check the file with `ggkit verify`"},
    {"-mu --model-url", .help = "download the GGUF file and name it with -m"},
    {"-hfd -hfrd --hf-repo-draft --spec-draft-hf", .help = "give hf:ORG/REPO to --model-draft"},
    {"--rope-scale --rope-scaling", .help = "to stretch the context N times, give 1/N to --rope-freq-scale"},
    {"-md --model-draft", .help = "only `ggkit run` and `ggkit chat` draft; leave it out"},
    {"-mm --mmproj", .help = "ggkit reads only text; leave it out"},
    {"--pooling --rerank --reranking",
     .help = "vectors are pooled as the file's pooling_type says, which `ggkit edit --set` changes"},
    {"--reasoning-format", .help = "a server always sends reasoning as reasoning_content; leave it out"},
    {"--ssl-key-file --ssl-cert-file --api-prefix", .help = "put a proxy such as nginx in front"},
    {"-mli --multiline-input", .help = "end a line with \\ to add another"},
    {"--samplers --sampling-seq --sampler-seq --top-nsigma --top-n-sigma "
     "--dry-multiplier --dry-base --dry-allowed-length --dry-penalty-last-n --dynatemp-range --dynatemp-exp",
     .help = "ggkit has the sampling stages that `ggkit run --help` lists, in one order"},
    {0},
};
