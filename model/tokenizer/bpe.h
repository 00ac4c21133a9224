/* The BPE model: from a word to its ids. */
#ifndef RF_MODEL_TOKENIZER_BPE_H
#define RF_MODEL_TOKENIZER_BPE_H

#include "model/tokenizer/fields.h"

/* ---- The model's tokens, by text and by id ---- */

typedef struct {
    uint32_t from, to; /* in `texts` */
} rf_token_place;

typedef struct {
    rf_chars texts;
    rf_token_place *places; /* by id */
    int32_t tokens, ids;    /* ids is the highest id plus one; some below it may have no token */
    int32_t *slots;         /* a hash table of ids, with -1 where free */
    size_t mask;
} rf_vocabulary;

/* -1 if there is no such token. */
int32_t rf_vocabulary_id(const rf_vocabulary *vocabulary, rf_view text);

/* Empty if there is no such id. */
static inline rf_view rf_vocabulary_text(const rf_vocabulary *vocabulary, int32_t id) {
    if (id < 0 || id >= vocabulary->ids) return (rf_view){"", 0};
    return rf_view_part(rf_chars_view(&vocabulary->texts), vocabulary->places[id].from, vocabulary->places[id].to);
}

/* The mask of a hash table that this many entries fill no more than half. */
static inline size_t rf_table_mask(size_t entries) {
    size_t slots = 2;
    while (slots < 2 * entries) slots *= 2;
    return slots - 1;
}

/* ---- The ranked merges ---- */

typedef struct {
    int32_t left, right, merged;
    uint32_t rank; /* from 1, and the lowest goes first; 0 in a free slot */
} rf_merge;

typedef struct {
    rf_merge *slots; /* a hash table by left and right */
    size_t mask;
    /* Whether any merge joins a token that ends in one byte to a token that starts with another. Where none does, the
     * two sides never meet and can be merged apart. That keeps the heap small when a whole book is one word. */
    bool joins[256][256];
} rf_merges;

typedef struct {
    int32_t id, previous, next; /* -1 past either end */
    uint32_t rank;              /* of the merge with the next symbol, or 0 */
} rf_symbol;

/* Working memory, kept from word to word. */
typedef struct {
    RF_LIST(rf_symbol) symbols;
    RF_LIST(uint64_t) heap;
} rf_merge_scratch;

/* Merges the ids from place `first` on, in place, in O(n log n). */
rf_status rf_merges_apply(const rf_merges *merges, const rf_vocabulary *vocabulary, rf_merge_scratch *scratch,
                          rf_ids *ids, size_t first);

/* ---- The model ---- */

typedef struct {
    rf_vocabulary vocabulary;
    rf_merges merges;
    int32_t byte_ids[256]; /* of the tokens <0x00> to <0xFF> under byte_fallback, else -1 */
    int32_t unknown;       /* -1 if a character without a token is dropped */
    bool fuse_unknown, ignore_merges;
} rf_bpe;

/* As with every stage: start from a zeroed struct, and free it even after a failure. */
rf_status rf_bpe_read(rf_bpe *bpe, const json_t *model);
void rf_bpe_free(rf_bpe *bpe);

/* Appends the word's ids. */
rf_status rf_bpe_encode(const rf_bpe *bpe, rf_view word, rf_merge_scratch *scratch, rf_ids *ids);

#endif
