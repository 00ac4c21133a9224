#include "scheduler/layout.h"

#include <math.h>
#include <stdbool.h>

#include "base/sizes.h"

const char *const rf_layout_names[] = {"dealt", "zigzag", "contiguous", NULL};

/* What a rank has been dealt so far. */
typedef struct {
    double seconds;
    int blocks;
} rank_load;

typedef struct {
    int position, index;
} block_key;

static int later_first(const void *a, const void *b) {
    const block_key *first = a, *second = b;
    return first->position != second->position ? second->position - first->position : second->index - first->index;
}

/* Gives each block in turn to the rank that would finish it soonest. Any rank that is not full beats any that is. */
static void deal_blocks(const block_key *order, int count, const rf_work *work, const rf_capability *capabilities,
                        const int *most_blocks, rank_load *loads, rf_layout *layout) {
    for (int rank = 0; rank < layout->ring_size; rank++) loads[rank].seconds = 0;
    for (const block_key *next = order; next < order + count; next++) {
        const rf_block block = layout->pack->at[next->index], fresh = rf_fresh_part(layout->pack, block);
        int best = 0;
        bool best_fits = false;
        double best_end = INFINITY;
        for (int rank = 0; rank < layout->ring_size; rank++) {
            const bool fits = loads[rank].blocks < most_blocks[rank];
            const double end =
                loads[rank].seconds + rf_block_seconds(work, &capabilities[rank], fresh.rows ? fresh : block);
            if ((fits && !best_fits) || (fits == best_fits && end < best_end)) {
                best = rank;
                best_fits = fits;
                best_end = end;
            }
        }
        layout->owner[next->index] = best;
        loads[best].seconds = best_end;
        loads[best].blocks++;
    }
}

/* Cached blocks cost the prefill nothing, so they are a deal of their own, which spreads their memory and traffic. */
static rf_status deal(const rf_work *work, const rf_capability *capabilities, const int *most_blocks,
                      rf_layout *layout) {
    const int blocks = layout->pack->blocks, cached = rf_cached_blocks(layout->pack);
    rank_load *loads = NULL;
    block_key *order = NULL;
    RF_TRY(RF_NEW(loads, layout->ring_size));
    const rf_status status = RF_NEW(order, blocks);
    if (order) {
        for (int index = 0; index < blocks; index++)
            order[index] = (block_key){layout->pack->at[index].position, index};
        qsort(order, (size_t)blocks, sizeof *order, later_first);
        deal_blocks(order, blocks - cached, work, capabilities, most_blocks, loads, layout);
        deal_blocks(order + blocks - cached, cached, work, capabilities, most_blocks, loads, layout);
    }
    free(order);
    free(loads);
    return status;
}

rf_status rf_layout_make(rf_layout_kind kind, const rf_pack *pack, int ring_size, const rf_work *work,
                         const rf_capability *capabilities, const int *most_blocks, rf_layout *layout) {
    *layout = (rf_layout){.pack = pack, .ring_size = ring_size};
    RF_TRY(RF_NEW(layout->owner, pack->blocks));
    if (kind == RF_DEALT) return deal(work, capabilities, most_blocks, layout);

    const int runs = kind == RF_ZIGZAG ? 2 * ring_size : ring_size;
    for (int index = 0; index < pack->blocks; index++) {
        const int run = (int)((int64_t)index * runs / pack->blocks);
        layout->owner[index] = run < ring_size ? run : runs - 1 - run;
    }
    return RF_OK;
}

/* A block's work depends on the keys before it, so the deal is that of a pack whose gaps are closed. */
rf_status rf_layout_again(const rf_layout *first, const rf_pack *rest, const rf_work *work,
                          const rf_capability *capabilities, rf_layout *layout) {
    rf_pack closed = *rest;
    int *most_blocks = NULL;
    *layout = (rf_layout){0};
    RF_TRY(RF_NEW(most_blocks, first->ring_size));
    for (int index = 0; index < first->pack->blocks; index++)
        most_blocks[first->owner[index]] += first->pack->at[index].rows == RF_BLOCK_ROWS;
    rf_status status = RF_NEW(closed.at, rest->blocks);
    for (int index = 0; index < rest->blocks && closed.at; index++)
        closed.at[index] = (rf_block){.position = rest->at[index].row, .rows = rest->at[index].rows};
    if (closed.at)
        status = rf_layout_make(RF_DEALT, &closed, first->ring_size, work, capabilities, most_blocks, layout);
    layout->pack = rest;
    rf_pack_free(&closed);
    free(most_blocks);
    return status;
}

void rf_layout_free(rf_layout *layout) {
    free(layout->owner);
    layout->owner = NULL;
}
