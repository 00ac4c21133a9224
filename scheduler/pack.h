/* The blocks of one prefill: of one sequence or of several, with those that they share held once. */
#ifndef RF_SCHEDULER_PACK_H
#define RF_SCHEDULER_PACK_H

#include <stdbool.h>

#include "base/blocks.h"
#include "base/status.h"

typedef struct {
    const int32_t *ids; /* those that follow the cache; a sequence without any shares nothing else */
    int tokens;         /* at least 1 */
    int generate;
    int request; /* the caller's own number for it */
} rf_sequence;

/* What holds for all sequences of a job. */
typedef struct {
    int cached;  /* tokens that come before each, whose keys and values are given */
    bool scored; /* every token predicts the next, so a shared block must be followed by one id too */
} rf_sharing;

/* The blocks stand in three runs: the cache's whole blocks, which have no queries; inner blocks; and the last block of
 * each sequence, which is never shared. Where the cache ends inside a block, each sequence's first block repeats that
 * end, so that a cell of the grid is always one block. */
typedef struct {
    const rf_sequence *sequences;
    int sequence_count, cached;
    int longest;   /* in positions, the cached ones included */
    int generated; /* tokens that decoding may add to the keys and values */
    int blocks;
    rf_block *at; /* their rows end to end */
} rf_pack;

/* The whole blocks that two sequences share, cached ones included. */
int rf_shared_blocks(const rf_sequence *a, const rf_sequence *b, rf_sharing sharing);

/* Orders sequences by their ids, so that those which start alike are neighbours. For qsort. */
int rf_compare_sequences(const void *a, const void *b);

/* Each sequence shares what it can with the one before. The pack points to them. Free it after a failure too. */
rf_status rf_pack_make(const rf_sequence *sequences, int count, rf_sharing sharing, rf_pack *pack);
void rf_pack_free(rf_pack *pack);

/* A pack of one sequence, less some blocks. The others keep their positions. dropped: [pack->blocks]. */
rf_status rf_pack_without(const rf_pack *pack, const bool *dropped, rf_pack *rest);

static inline int rf_pack_rows(const rf_pack *pack) {
    return pack->at[pack->blocks - 1].row + pack->at[pack->blocks - 1].rows;
}

static inline int rf_cached_blocks(const rf_pack *pack) { return pack->cached / RF_BLOCK_ROWS; }

/* A block without its cached rows. */
static inline rf_block rf_fresh_part(const rf_pack *pack, rf_block block) {
    const int behind = pack->cached - block.position;
    int skip = behind > 0 ? behind : 0;
    if (skip > block.rows) skip = block.rows;
    return (rf_block){block.sequence, block.position + skip, block.rows - skip, block.row + skip, block.children};
}

#endif
