#include "scheduler/pack.h"

#include "base/sizes.h"

static int common_ids(const rf_sequence *a, const rf_sequence *b) {
    const int most = a->ids && b->ids ? (int)rf_min(a->tokens, b->tokens) : 0;
    int count = 0;
    while (count < most && a->ids[count] == b->ids[count]) count++;
    return count;
}

int rf_shared_blocks(const rf_sequence *a, const rf_sequence *b, rf_sharing sharing) {
    const int64_t alike = rf_min(common_ids(a, b) - sharing.scored, rf_min(a->tokens, b->tokens) - 1);
    return (int)((sharing.cached + rf_max(alike, 0)) / RF_BLOCK_ROWS);
}

int rf_compare_sequences(const void *a, const void *b) {
    const rf_sequence *first = a, *second = b;
    const int at = common_ids(first, second);
    if (at < first->tokens && at < second->tokens) return first->ids[at] < second->ids[at] ? -1 : 1;
    return first->tokens != second->tokens ? first->tokens - second->tokens : first->request - second->request;
}

static int blocks_of(const rf_pack *pack, int sequence) {
    return (int)rf_ceil_div(pack->cached + pack->sequences[sequence].tokens, RF_BLOCK_ROWS);
}

/* shared[s]: the blocks that sequence s has from the one before; none for the first, or for one past the last. */
static void add_block(rf_pack *pack, const int *shared, int sequence, int cell) {
    const rf_block *before = pack->blocks > 0 ? &pack->at[pack->blocks - 1] : &(rf_block){0};
    rf_block block = {.sequence = sequence, .position = cell * RF_BLOCK_ROWS, .row = before->row + before->rows};
    block.rows = (int)rf_min(RF_BLOCK_ROWS, pack->cached + pack->sequences[sequence].tokens - block.position);
    while (shared[sequence + block.children + 1] > cell) block.children++;
    pack->at[pack->blocks++] = block;
}

rf_status rf_pack_make(const rf_sequence *sequences, int count, rf_sharing sharing, rf_pack *pack) {
    *pack = (rf_pack){.sequences = sequences, .sequence_count = count, .cached = sharing.cached};
    int *shared = NULL;
    RF_TRY(RF_NEW(shared, count + 1));
    int64_t blocks = 0;
    for (int s = 0; s < count; s++) {
        if (s > 0) shared[s] = rf_shared_blocks(&sequences[s - 1], &sequences[s], sharing);
        blocks += blocks_of(pack, s) - shared[s];
        pack->longest = (int)rf_max(pack->longest, pack->cached + sequences[s].tokens);
        pack->generated += (int)rf_max(sequences[s].generate - 1, 0);
    }

    /* First the blocks that each sequence adds, but for its last, and then every sequence's last. */
    const rf_status status = RF_NEW(pack->at, blocks);
    for (int s = 0; s < count && pack->at; s++)
        for (int cell = shared[s]; cell < blocks_of(pack, s) - 1; cell++) add_block(pack, shared, s, cell);
    for (int s = 0; s < count && pack->at; s++) add_block(pack, shared, s, blocks_of(pack, s) - 1);
    free(shared);
    return status;
}

rf_status rf_pack_without(const rf_pack *pack, const bool *dropped, rf_pack *rest) {
    *rest = *pack;
    rest->blocks = 0;
    RF_TRY(RF_NEW(rest->at, pack->blocks));
    for (int index = 0, row = 0; index < pack->blocks; index++) {
        if (dropped[index]) continue;
        rf_block block = pack->at[index];
        block.row = row;
        row += block.rows;
        rest->at[rest->blocks++] = block;
    }
    return RF_OK;
}

void rf_pack_free(rf_pack *pack) {
    free(pack->at);
    pack->at = NULL;
}
