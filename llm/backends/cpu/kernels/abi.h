// What Python and the kernels share.
#pragma once

#include <stddef.h>
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))

enum { PAGE_TOKENS = 32, NO_TOKEN = -1, NO_STATE = -1 };
enum { MAX_HEAD_DIM = 576, MAX_ENCODER_HEAD_DIM = 256, MAX_SCAN_DIM = 256 };

// The task plans for up to this many threads are tuned by timing. Those for more also even out the
// threads' work, as benchmarks/task_plans calculates it.
enum { FEW_THREADS = 2 };

typedef uint16_t Bf16;

typedef struct {
    size_t size;
    const char *fields;
} Declaration;

// Declares a struct that Python fills in. The text of its fields is exported too: abi.py builds
// the same struct from it at load, and checks its size. Fields are numbers, pointers or STRUCTs.
#define STRUCT(Name, ...)                \
    typedef struct {                     \
        __VA_ARGS__                      \
    } Name;                              \
    EXPORT __attribute__((weak)) const Declaration Name##_declaration = {sizeof(Name), #__VA_ARGS__}

// A kernel's work is cut into tasks that any thread may run, in any order.
typedef struct {
    const char *arguments;  // The name of its STRUCT.
    int (*count_tasks)(const void *arguments);
    void (*run_task)(const void *arguments, int task, int thread);
} Kernel;

#define KERNEL(name, Arguments, count, run)                                  \
    static int name##_count(const void *arguments) {                         \
        return count((const Arguments *)arguments);                          \
    }                                                                        \
    static void name##_run(const void *arguments, int task, int thread) {    \
        run((const Arguments *)arguments, task, thread);                     \
    }                                                                        \
    EXPORT const Kernel name##_kernel = {#Arguments, name##_count, name##_run}

STRUCT(Call, const Kernel *kernel; const void *arguments;);

// How this build wants its data laid out, and its limits; see tile.h, quantized.h and coded.h.
STRUCT(Layout,
    int32_t panel, tile_rows, strip, depth_padding, operand_bytes, segment, segment_bytes;
    int32_t max_head_dim, max_encoder_head_dim, max_scan_dim, split_panels_for_each_thread;
    int32_t superblock, unit, unit_bytes, wide_codes_are_signed;
);

// Matches `Chunk` in step.py.
STRUCT(Chunk, int32_t slot, start, length, logits, is_prompt, is_long;);

// All that changes from step to step. Calls only point here, so a recorded list can be replayed.
STRUCT(Step,
    int32_t chunk_count, token_count, logit_count, threads;
    int32_t single_count;  // How many chunks at the front have one token each.
    const Chunk *chunks;
    // By slot:
    const int32_t *tokens;
    const volatile int32_t *abandoned;
    int32_t tokens_stride, page_table_stride;
    volatile uint32_t *kernel_calls;  // Counts on, for another thread to see that a step moves.
    // The recurrent states; see state_indices.py.
    const int32_t *state_pages, *state_sources, *state_targets;
    int32_t pages_in_state;
    int64_t page_bytes;
    uint8_t *cache;
    // What images change; see `MediaInputs` in media.py. Each is NULL where it is as in a text.
    const float *embeddings;
    const int32_t *embedding_rows, *rope_positions, *last_visible;
    int32_t embedding_width;
    int32_t has_ranks, is_stopped;  // With other ranks, only their vote stops a step early.
);

// How a number's bits are read. Matches `KINDS` in coding.py.
enum { UNSIGNED, TABLE, FLOAT32, BFLOAT16, FLOAT16, E4M3, E8M0 };

// Numbers in a superblock's header, from bit `start` on, each for `span` inputs. None if no `bits`.
STRUCT(Field, int32_t start, bits, kind, zero, span;);
STRUCT(Product, Field fine, coarse; float sign;);

// Where a file's quantized weights lie in their panels, and what they mean; see coded.h.
// A weight is its code plus `base`, times its scale, plus its offset.
STRUCT(Coding,
    int32_t bits, kind, base, largest_code;
    int32_t group;  // The inputs that are summed before they are scaled.
    int32_t header_words;
    Product scales, offsets;
    const uint8_t *levels;  // The codes of a TABLE.
);

// One packed matrix, or a stack of them. A gated one has twice `outputs` rows.
STRUCT(Matrix,
    int32_t inputs, outputs, bits, is_gated;
    uint8_t *panels;
    const float *bias;  // [matrix][panel][PANEL], or NULL.
    // If quantized, [matrix][input]: weights were divided by it, so activations are multiplied.
    const float *input_scales;
    const Coding *coding;  // If the weights keep their file's codes. Then `bits` is unused.
    const int32_t *input_orders;  // [matrix][column]: the input that it meets. NULL if in order.
);

// Rows that are multiplied by one matrix of a stack.
STRUCT(RowBlock, int32_t matrix, first, end;);

// A buffer with a row for each token, or some of its columns; see activation.h.
STRUCT(Activation,
    void *data;
    // The number of its rows. For rows that are sorted by expert, the number of `blocks`.
    const int32_t *count;
    const RowBlock *blocks;
    int32_t width;
    int32_t stride;  // Between rows of floats. 0 if it lies in tiles of operands instead.
);
