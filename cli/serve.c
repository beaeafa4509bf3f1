/* ggkit serve: a model behind OpenAI's API. */
#include <signal.h>
#include <stdlib.h>
#include <time.h>

#include "cli/generate.h"
#include "serve/http.h"
#include "text/template.h"

static const cli_option options[] = {
    {"--host", CLI_TEXT, "ADDRESS", "listen here (default 127.0.0.1); any but loopback needs a key"},
    {"--port", CLI_INT, "N", "listen on this port (default 8080); 0 takes one that is free", 0, 65535},
    {"-np --parallel", CLI_INT, "N", "replies written at once (default 4), each with a context of -c tokens", 1, 256},
    {"-a --alias", CLI_TEXT, "NAME", "the model's name in answers (default: that of its file)"},
    {"--api-key", CLI_TEXT, "KEY", "require this key; may be repeated, or be several between commas"},
    {"--api-key-file", CLI_PATH, "FILE", "the same for each line of a file, which other users cannot see in ps"},
    {"--no-api-key", CLI_FLAG, NULL, "let whoever can reach the address use the model"},
    {"--allow-origin --cors-origins", CLI_TEXT, "ORIGIN",
     "let pages from here call it, as https://chat.example or *; may be repeated"},
    {"--max-connections", CLI_INT, "N", "close any beyond so many (default 256)", 1, 4096},
    {"--max-queue", CLI_INT, "N", "refuse a request when so many wait for a slot (default 128)", 0, 4096},
    {"-to --timeout", CLI_INT, "SECONDS", "close a connection that is idle for so long (default 60)", 1, 86400},
    {"-n --n-predict --predict", CLI_INT, "N", "tokens in a reply unless the request says; -1 (default): no limit", -1,
     INT32_MAX},
    {"--chat-template", CLI_TEXT, "NAME", "a built-in template, or another that the model names"},
    {"--chat-template-file", CLI_PATH, "FILE", "use the Jinja template in a file"},
    {"--chat-template-kwargs", CLI_TEXT, "JSON", "variables for the template, which a request may add to"},
    {"-rea --reasoning", CLI_TEXT, "WHEN",
     "whether a model reasons unless the request says: on, off or auto (default)"},
    {"--reasoning-budget", CLI_INT, "N", "0 is --reasoning off; -1 (default): no limit", -1, 0},
    {"--embeddings --embedding --metrics -cb --cont-batching --no-context-shift", CLI_FLAG, NULL,
     "accepted, since these always hold"},
    {0},
};

static void add_words(gk_buf *list, const char *text, const char *between) {
    while (*text) {
        gk_str word = gk_str_trim(gk_take_word(&text, between));
        gk_buf_append(list, &word, word.len ? sizeof word : 0);
    }
}

static gk_status add_keys(gk_arena *arena, const char *path, gk_buf *keys, gk_error *err) {
    gk_str file;
    GK_TRY(gk_read_text(arena, path, 1 << 20, &file, err));
    if (memchr(file.ptr, '\0', file.len))
        return gk_fail(err, GK_ERR_FORMAT, "%s: it holds NUL bytes; save it as UTF-8, with a key on each line", path);
    for (const char *text = file.ptr; *text;) {
        gk_str line = gk_str_trim(gk_take_word(&text, "\r\n"));
        gk_buf_append(keys, &line, line.len && *line.ptr != '#' ? sizeof line : 0);
    }
    return GK_OK;
}

static gk_status read_access(const cli_args *args, gk_access *out, gk_error *err) {
    gk_arena *arena = cli_arena(args);
    gk_buf keys = {0}, origins = {0};
    const char *given = getenv("LLAMA_API_KEY"), *file = getenv("LLAMA_ARG_API_KEY_FILE");
    gk_status status = file && *file ? add_keys(arena, file, &keys, err) : GK_OK;
    add_words(&keys, given ? given : "", ",");
    for (int i = 0; status == GK_OK && cli_nth(args, "--api-key-file", i); i++)
        status = add_keys(arena, cli_nth(args, "--api-key-file", i), &keys, err);
    for (int i = 0; cli_nth(args, "--api-key", i); i++)
        add_words(&keys, cli_nth(args, "--api-key", i), ",");
    for (int i = 0; cli_nth(args, "--allow-origin", i); i++)
        add_words(&origins, cli_nth(args, "--allow-origin", i), ",");
    gk_str *allowed = gk_arena_copy(arena, origins.data, origins.len);
    *out = (gk_access){gk_arena_copy(arena, keys.data, keys.len), allowed, keys.len / sizeof(gk_str),
                       origins.len / sizeof(gk_str)};
    arena->failed |= keys.failed || origins.failed;
    gk_buf_free(&keys);
    gk_buf_free(&origins);
    GK_TRY(status);
    GK_TRY(gk_arena_check(arena, err));
    for (size_t i = 0; i < out->origin_count; i++) {
        allowed[i].len -= gk_str_ends(allowed[i], "/");
        if (!gk_str_is(allowed[i], "*") && !gk_str_contains(allowed[i], "://"))
            return gk_fail(err, GK_ERR_ARGUMENT, "'%.*s' is no origin; write it as https://chat.example",
                           GK_STR_ARG(allowed[i]));
    }
    if (out->key_count == 0 && cli_has(args, "--api-key --api-key-file"))
        return gk_fail(err, GK_ERR_ARGUMENT, "the key is empty; give one that is not");
    if (out->key_count == 0 && (given || file) && !cli_has(args, "--no-api-key"))
        return gk_fail(err, GK_ERR_ARGUMENT, "%s is set but gives no key; give one, or unset it",
                       given ? "LLAMA_API_KEY" : "LLAMA_ARG_API_KEY_FILE");
    return GK_OK;
}

static gk_status bind_port(const cli_args *args, gk_server **out, gk_error *err) {
    gk_server_options o = {.host = cli_text(args, "--host", "127.0.0.1"),
                           .port = (int)cli_int(args, "--port", 8080),
                           .open_without_key = cli_has(args, "--no-api-key"),
                           .most_connections = (int)cli_int(args, "--max-connections", 256),
                           .most_waiting = (int)cli_int(args, "--max-queue", 128),
                           .idle_seconds = (int)cli_int(args, "--timeout", 60)};
    GK_TRY(read_access(args, &o.access, err));
    return gk_server_bind(&o, out, err);
}

/* A model with no template still completes and embeds. One that is asked for must work. */
static gk_status read_template(const cli_args *args, gk_served *served, gk_error *err) {
    gk_str source = {cli_text(args, "--chat-template", NULL)};
    if (cli_has(args, "--chat-template-file"))
        GK_TRY(gk_template_read(cli_arena(args), cli_text(args, "--chat-template-file", ""), &source, err));
    served->chat_template = source.ptr;
    served->variables = cli_text(args, "--chat-template-kwargs", NULL);
    gk_buf stops = {0};
    gk_chat_find_stops(served->model->tokenizer, source.ptr, served->variables, cli_arena(args), &stops);
    served->stops = gk_arena_copy(cli_arena(args), stops.data, stops.len);
    served->stop_count = stops.len / sizeof(gk_str);
    cli_arena(args)->failed |= stops.failed;
    gk_buf_free(&stops);
    GK_TRY(gk_arena_check(cli_arena(args), err));
    gk_token *tokens = NULL;
    size_t count;
    gk_status status = gk_chat_tokenize_quoted(served->model->tokenizer, source.ptr, served->variables,
                                               &(gk_message){"user", gk_cstr("a")}, 1, &tokens, &count, err);
    if (status == GK_OK)
        gk_arena_defer(cli_arena(args), free, tokens);
    else if (!source.ptr && !served->variables && gk_check_predicts(served->model, NULL) == GK_OK)
        cli_note("chat will be refused: %s", cli_advise(err->message).text);
    return source.ptr || served->variables ? status : GK_OK;
}

static gk_status describe(const cli_args *args, const gk_loaded *loaded, gk_sampling *sampling, gk_served *served,
                          gk_error *err) {
    const gk_model *model = loaded->model;
    gk_sampler *trial = NULL;
    uint64_t seed = sampling->options.seed;
    GK_TRY(
        gk_sampling_create(sampling, gk_model_file(model), model->tokenizer, gk_model_vocab_size(model), &trial, err));
    gk_sampler_free(trial);
    cli_print_sampling(sampling);
    sampling->options.seed = seed;
    *served = (gk_served){
        .model = model,
        .name = cli_text(args, "--alias", gk_path_name(model->plan->path)),
        .sampling = sampling->options,
        .reasoning = cli_int(args, "--reasoning-budget", -1) == 0 ? "off" : cli_text(args, "--reasoning", "auto"),
        .max_tokens = cli_int(args, "-n", -1),
        .length = gk_context_length(loaded->context)};
    return read_template(args, served, err);
}

static volatile sig_atomic_t signals;

static void count_stop(int signal_number) {
    (void)signal_number;
    signals = signals + 1;
}

/* The first signal lets running replies finish, and the second does not. */
static void serve_until_stopped(gk_server *server) {
    const struct timespec moment = {.tv_nsec = 50000000};
    struct sigaction action = {.sa_handler = count_stop, .sa_flags = SA_RESTART};
    sigaction(SIGINT, &action, NULL);
    sigaction(SIGTERM, &action, NULL);
    fprintf(stderr, "listening on %s\n", gk_server_url(server));
    while (!signals)
        nanosleep(&moment, NULL);
    if (gk_server_drain(server) > 0)
        cli_note("finishing the replies under way; stop it again to cut them off");
    while (signals < 2 && gk_server_drain(server) > 0)
        nanosleep(&moment, NULL);
}

static int run(const cli_args *args) {
    gk_server *server = NULL;
    gk_engine *engine = NULL;
    gk_loaded loaded = {0};
    gk_sampling sampling = {0};
    gk_served served;
    gk_error err;
    const char *when = cli_text(args, "--reasoning", "auto");
    if (!gk_is_listed("on off auto", gk_cstr(when)))
        return cli_usage(args, "--reasoning takes on, off or auto, not '%s'", when);
    signal(SIGPIPE, SIG_IGN);
    bool ready = cli_read_sampling(args, &sampling, &err) == GK_OK && bind_port(args, &server, &err) == GK_OK;
    int slots = (int)cli_int(args, "-np", 4);
    int status = ready ? cli_model_open(args, cli_model_path(args), slots, &loaded) : cli_fail(&err);
    if (ready && status == CLI_OK) {
        gk_context_options context = cli_context_options(args, 0);
        context.length = gk_context_length(loaded.context);
        if (describe(args, &loaded, &sampling, &served, &err) == GK_OK &&
            gk_engine_create(&loaded.context, &context, slots, &engine, &err) == GK_OK &&
            gk_server_start(server, &served, engine, &err) == GK_OK)
            serve_until_stopped(server);
        else
            status = cli_fail(&err);
    }
    gk_server_free(server);
    gk_engine_free(engine);
    gk_unload(&loaded);
    gk_buf_free(&sampling.biases);
    gk_buf_free(&sampling.unknown_keys);
    return status;
}

const cli_command cli_serve = {
    .name = "serve",
    .operands = "[MODEL]",
    .summary = "serve a model through OpenAI's API",
    .details =
        "It answers /v1/chat/completions, /v1/completions and /v1/embeddings, and has a chat page at /.\n"
        "The sampling options are the defaults for requests. LLAMA_API_KEY and LLAMA_ARG_API_KEY_FILE add keys.\n"
        "\n"
        "  ggkit serve model.gguf\n"
        "  ggkit serve -m model.gguf --host 0.0.0.0 --api-key-file keys.txt -np 8 -c 16384",
    .options = {cli_model_table, options, cli_sampling_table, cli_adapter_table, cli_load_table},
    .max_operands = 1,
    .run = run,
};
