// Moves the bits of a file's blocks into coded panels, at load. A task is one panel.
#include "coded.h"

// Takes some bits from a word of a superblock in the file to a word of it in the panel.
STRUCT(BitMove, int32_t source, target, rotation, mask;);

STRUCT(Repack,
    const uintptr_t *rows;  // Where each output's blocks are.
    int32_t row_bytes, superblock_bytes;
    const BitMove *moves;
    int32_t move_count;
    const uint32_t *flips;  // The bits to invert in each target word.
    Matrix matrix;
);

static int count_panels(const Repack *repack) { return panel_count(&repack->matrix); }

// Reads one superblock of LANES outputs, a lane for each. What lies past the matrix is zero.
INLINE void transpose(const Repack *repack, int panel, int half, int superblock, int word_count,
                      uint32_t words[][LANES]) {
    const int first = superblock * repack->superblock_bytes;
    const int bytes = min_int(repack->superblock_bytes, repack->row_bytes - first);
    for (int lane = 0; lane < LANES; lane++) {
        const int row = row_of_output(&repack->matrix, panel, half * LANES + lane);
        int word = 0;
        if (row >= 0) {
            const uint8_t *from = (const uint8_t *)repack->rows[row] + first;
            prefetch_range((const char *)from + 2 * bytes, bytes);
            for (; word < bytes / 4; word++) memcpy(&words[word][lane], from + 4 * word, 4);
            if (bytes % 4) {
                words[word][lane] = 0;
                memcpy(&words[word++][lane], from + bytes / 4 * 4, bytes % 4);
            }
        }
        for (; word < word_count; word++) words[word][lane] = 0;
    }
}

// Stores the floats of one row of words input by input.
INLINE void store_floats(uint8_t *row, int half, Bits words, int bits) {
    for (int input = 0; input < 32 / bits; input++, words >>= bits) {
        uint8_t *to = row + (2 * input + half) * LANES * bits / 8;
        const Halves halves = __builtin_convertvector(words, Halves);
        const Bytes bytes = __builtin_convertvector(words, Bytes);
        bits == 16 ? memcpy(to, &halves, sizeof halves) : memcpy(to, &bytes, sizeof bytes);
    }
}

// Writes a superblock's header and the codes of its first `depth` inputs.
INLINE void move_bits(const Repack *repack, uint32_t words[][LANES], int half, int depth,
                      uint8_t *header, uint8_t *codes) {
    const Coding *coding = repack->matrix.coding;
    const int header_words = coding->header_words;
    const BitMove *move = repack->moves, *end = move + repack->move_count;  // Sorted by target.
    for (int target = 0; target < header_words + depth / UNIT * coding->bits; target++) {
        Bits moved = repack->flips[target] + (Bits){0};
        for (; move < end && move->target == target; move++) {
            const Bits source = (Bits)vec_load(words[move->source]);
            const int left = move->rotation;
            moved ^= (source << left | source >> (-left & 31)) & (uint32_t)move->mask;
        }
        const int in_codes = target - header_words;
        uint8_t *row = in_codes < 0 ? header + target * PAIR_BYTES : codes + in_codes * PAIR_BYTES;
        if (in_codes >= 0 && has_float_codes(coding))
            store_floats(row, half, moved, coding->bits);
        else
            vec_store(row + half * sizeof(Vec), (Vec)moved);
    }
}

static void run_repack(const Repack *repack, int panel, int thread) {
    const Matrix *matrix = &repack->matrix;
    const int word_count = ceil_div(repack->superblock_bytes, 4);
    const int header_bytes = matrix->coding->header_words * PAIR_BYTES;
    _Alignas(64) uint32_t words[word_count][LANES];
    for (int slice = 0; slice < slice_count(matrix); slice++) {
        const int start = slice_start(matrix, slice), end = slice_start(matrix, slice + 1);
        uint8_t *header = panel_at(matrix, panel) + bytes_for_depth(matrix, start);
        uint8_t *codes = header + ceil_div(end - start, SUPERBLOCK) * header_bytes;
        for (int at = start; at < end; at += SUPERBLOCK) {
            for (int half = 0; half < 2; half++) {
                transpose(repack, panel, half, at / SUPERBLOCK, word_count, words);
                move_bits(repack, words, half, min_int(SUPERBLOCK, end - at), header, codes);
            }
            header += header_bytes, codes += SUPERBLOCK / UNIT * matrix->coding->bits * PAIR_BYTES;
        }
    }
}

KERNEL(repack, Repack, count_panels, run_repack);
