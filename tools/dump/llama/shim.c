// Runs one build of llama.cpp for shim.py, and reports each graph node as it is computed.
//
// llama.cpp's structs change between builds, so this file is compiled against the build's own headers, with HAS_x
// defined for each optional struct field x that they have. It knows nothing of taps.
//
// A request is a command and its arguments on stdin: int64 numbers, and byte strings that follow their length.
// A reply is lines of tab-separated fields on stdout, and ends with "ok" and a number.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "ggml-backend.h"
#include "llama.h"

enum command { LOAD_MODEL, NEW_CONTEXT, DECODE, HIDDEN_ROWS, REMOVE_ROWS, SAVE_STATE, RESTORE_STATE, READ, NEXT_NODE };

static FILE * replies;

// The hidden rows that feed the draft. Before llama.h declared these two, they had C++ names only.
static void (*enable_hidden)(struct llama_context *, bool enabled, bool output_rows_only);
static float * (*hidden_row)(struct llama_context *, int32_t row);
static const char * const HIDDEN_SYMBOLS[][2] = {
    {"llama_set_embeddings_nextn", "llama_get_embeddings_nextn_ith"},
    {"_Z26llama_set_embeddings_nextnP13llama_contextbb", "_Z30llama_get_embeddings_nextn_ithP13llama_contexti"},
    {"_Z29llama_set_embeddings_pre_normP13llama_contextbb", "_Z33llama_get_embeddings_pre_norm_ithP13llama_contexti"},
};

static void receive(void * data, size_t size) {
    if (fread(data, 1, size, stdin) != size) {
        _exit(0);  // the parent has closed the pipe
    }
}

static int64_t next_number(void) {
    int64_t number;
    receive(&number, sizeof number);
    return number;
}

static void * next_pointer(void) {
    return (void *) (intptr_t) next_number();
}

// The next byte string with a NUL after it, or NULL if it is empty. The caller owns it.
static void * next_bytes(void) {
    size_t size = next_number();
    void * data = size ? calloc(size + 1, 1) : NULL;
    receive(data, size);
    return data;
}

static void reply(int64_t result) {
    fprintf(replies, "ok\t%" PRId64 "\n", result);
    fflush(replies);
}

static void log_errors(enum ggml_log_level level, const char * text, void * unused) {
    if (level == GGML_LOG_LEVEL_ERROR) {
        fputs(text, stderr);
    }
}

// Seven fields: name, op, address, type, offset in the viewed tensor, shape and strides.
static void describe(const struct ggml_tensor * t) {
    if (!t) {
        fputs("\t\t\t\t\t\t\t", replies);
        return;
    }
    fprintf(replies, "\t%s\t%s\t%" PRIdPTR "\t%s\t%zu", t->name, ggml_op_name(t->op), (intptr_t) t,
            ggml_type_name(t->type), t->view_offs);
    fprintf(replies, "\t%" PRId64 " %" PRId64 " %" PRId64 " %" PRId64, t->ne[3], t->ne[2], t->ne[1], t->ne[0]);
    fprintf(replies, "\t%zu %zu %zu %zu", t->nb[3], t->nb[2], t->nb[1], t->nb[0]);
}

static void read_tensor(void) {
    const struct ggml_tensor * tensor = next_pointer();
    size_t size = next_number();
    void * data = malloc(size);
    ggml_backend_tensor_get(tensor, data, 0, size);
    fwrite(data, 1, size, replies);
    fflush(replies);
    free(data);
}

// Stopping at every node keeps llama.cpp from fusing, so values do not depend on which taps are read.
static bool on_node(struct ggml_tensor * node, bool asking, void * unused) {
    if (!asking) {
        fputs("node", replies);
        describe(node);
        describe(node->src[0]);
        describe(node->src[1]);
        describe(node->view_src);
        fputc('\n', replies);
        fflush(replies);
        while (next_number() == READ) {
            read_tensor();
        }
    }
    return true;
}

static int64_t load_model(void) {
    const char * path = next_bytes();
    // The model keeps pointers to its devices and overrides, so they are never freed.
    struct llama_model_tensor_buft_override * overrides = calloc(2, sizeof *overrides);
    overrides[0].pattern = next_bytes();
    overrides[0].buft = ggml_backend_cpu_buffer_type();

    struct llama_model_params params = llama_model_default_params();
    params.tensor_buft_overrides = overrides[0].pattern ? overrides : NULL;
    params.devices = next_bytes();
    params.n_gpu_layers = next_number();
    params.use_extra_bufts = false;  // repacked weights take other kernels, with other rounding
    bool with_draft = next_number();
#ifdef HAS_load_mtp
    params.load_mtp = with_draft;
#endif
    return (intptr_t) llama_model_load_from_file(path, params);
}

static int64_t new_context(void) {
    struct llama_model * model = next_pointer();
    struct llama_context_params params = llama_context_default_params();
    params.n_seq_max = next_number();
    params.n_ctx = next_number();
    params.n_batch = params.n_ubatch = next_number();
    params.n_threads = params.n_threads_batch = next_number();
    params.flash_attn_type = next_number() ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
    params.cb_eval = on_node;
    int64_t output_rows = next_number();
    int64_t rollback_rows = next_number();
    bool draft = next_number();
#ifdef HAS_n_outputs_max
    params.n_outputs_max = output_rows;
#endif
#ifdef HAS_n_rs_seq
    params.n_rs_seq = rollback_rows;
#endif
#ifdef HAS_ctx_type
    params.ctx_type = draft ? LLAMA_CONTEXT_TYPE_MTP : LLAMA_CONTEXT_TYPE_DEFAULT;
#endif
    struct llama_context * context = llama_init_from_model(model, params);
    if (context && enable_hidden) {
        enable_hidden(context, true, false);  // the last layer then computes every row, not only those with logits
    }
    return (intptr_t) context;
}

static int64_t decode(void) {
    struct llama_context * context = next_pointer();
    llama_seq_id sequence = next_number();
    int32_t rows = next_number();
    llama_pos start = next_number();
    int32_t output_rows = next_number();

    struct llama_batch batch = {.n_tokens = rows};
    batch.token = next_bytes();
    batch.embd = next_bytes();
    batch.pos = calloc(4 * rows, sizeof *batch.pos);
    batch.n_seq_id = calloc(rows, sizeof *batch.n_seq_id);
    batch.seq_id = calloc(rows + 1, sizeof *batch.seq_id);
    batch.logits = calloc(rows, sizeof *batch.logits);
    for (int32_t row = 0; row < rows; row++) {
        for (int section = 0; section < 4; section++) {  // of M-RoPE
            batch.pos[section * rows + row] = start + row;
        }
        batch.n_seq_id[row] = 1;
        batch.seq_id[row] = &sequence;
        batch.logits[row] = row >= rows - output_rows;
    }
    int32_t status = llama_decode(context, batch);
    llama_synchronize(context);
    void * arrays[] = {batch.token, batch.embd, batch.pos, batch.n_seq_id, batch.seq_id, batch.logits};
    for (size_t i = 0; i < sizeof arrays / sizeof *arrays; i++) {
        free(arrays[i]);
    }
    return status;
}

static int64_t hidden_rows(void) {
    struct llama_context * context = next_pointer();
    int32_t rows = next_number();
    size_t width = next_number();
    for (int32_t row = 0; row < rows; row++) {
        fwrite(hidden_row(context, row), sizeof(float), width, replies);
    }
    return 0;
}

static int64_t remove_rows(void) {
    struct llama_context * context = next_pointer();
    llama_seq_id sequence = next_number();
    return llama_memory_seq_rm(llama_get_memory(context), sequence, next_number(), -1);
}

// Saves one sequence's recurrent state, or puts back the one that was last saved.
static int64_t copy_state(bool saving) {
    static uint8_t * state;
    static size_t size;
    struct llama_context * context = next_pointer();
    llama_seq_id sequence = next_number();
    if (!saving) {
        return llama_state_seq_set_data_ext(context, state, size, sequence, LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY);
    }
    size = llama_state_seq_get_size_ext(context, sequence, LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY);
    state = realloc(state, size);
    return llama_state_seq_get_data_ext(context, state, size, sequence, LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY);
}

static void describe_build(void) {
    fprintf(replies, "version\tggml %s (%s)\n", ggml_version(), ggml_commit());
    for (size_t i = 0; i < sizeof HIDDEN_SYMBOLS / sizeof *HIDDEN_SYMBOLS && !enable_hidden; i++) {
        enable_hidden = dlsym(RTLD_DEFAULT, HIDDEN_SYMBOLS[i][0]);
        hidden_row = dlsym(RTLD_DEFAULT, HIDDEN_SYMBOLS[i][1]);
        if (enable_hidden) {
            fprintf(replies, "hidden\t%s\n", HIDDEN_SYMBOLS[i][0]);
        }
    }
    for (size_t i = 0; i < ggml_backend_dev_count(); i++) {
        ggml_backend_dev_t device = ggml_backend_dev_get(i);
        enum ggml_backend_dev_type type = ggml_backend_dev_type(device);
        if (type == GGML_BACKEND_DEVICE_TYPE_GPU || type == GGML_BACKEND_DEVICE_TYPE_IGPU) {
            fprintf(replies, "gpu\t%" PRIdPTR "\t%s\t%s\n", (intptr_t) device,
                    ggml_backend_reg_name(ggml_backend_dev_backend_reg(device)), ggml_backend_dev_description(device));
        }
    }
}

// The one argument is the folder that holds the backends, for a build that loads them at run time.
int main(int argc, char ** argv) {
    replies = fdopen(dup(STDOUT_FILENO), "w");
    dup2(STDERR_FILENO, STDOUT_FILENO);  // whatever llama.cpp prints stays out of the replies
    llama_log_set(log_errors, NULL);
    if (!ggml_backend_reg_count()) {
        ggml_backend_load_all_from_path(argv[1]);
    }
    if (!ggml_backend_reg_count()) {
        ggml_backend_load_all();  // from the folder that a packaged build was configured with
    }
    llama_backend_init();
    describe_build();
    reply(0);
    for (;;) {
        switch (next_number()) {
            case LOAD_MODEL: reply(load_model()); break;
            case NEW_CONTEXT: reply(new_context()); break;
            case DECODE: reply(decode()); break;
            case HIDDEN_ROWS: reply(hidden_rows()); break;
            case REMOVE_ROWS: reply(remove_rows()); break;
            case SAVE_STATE: reply(copy_state(true)); break;
            case RESTORE_STATE: reply(copy_state(false)); break;
            default: return 1;
        }
    }
}
