#include "scheduler/cost.h"

#include <math.h>
#include <stdbool.h>

#include "base/sizes.h"
#include "scheduler/route.h"

typedef struct {
    const rf_layout *layout;
    const rf_job_cost *cost;
    const rf_capability *capabilities;
    rf_rank_time *times;

    int panels;
    double *gather;  /* [panels], by turn: seconds to go round the ring */
    double *tokens;  /* [ring_size] */
    double *queries; /* [ring_size]: the tokens that go through the whole layer */
    double *pairs;   /* [1 + panels, ring_size]: on the diagonal, then in each panel */
} model;

/* The largest share sets the pace of each of the ranks - 1 steps. */
static double gather_seconds(const model *m, rf_link_rate link, int first, int end) {
    const rf_layout *layout = m->layout;
    double *shares = m->queries; /* not yet in use */
    double most = 0;
    for (int rank = 0; rank < layout->ring_size; rank++) shares[rank] = 0;
    for (int index = first; index < end; index++)
        shares[layout->owner[index]] += layout->pack->at[index].rows * m->cost->row_bytes;
    for (int rank = 0; rank < layout->ring_size; rank++) most = fmax(most, shares[rank]);
    const int hops = layout->ring_size - 1;
    return hops * most / link.bytes_per_second + hops * link.latency;
}

/* Counts the queries and pairs of the blocks from `first_block` on. */
static void count_work(model *m, int first_block) {
    const rf_layout *layout = m->layout;
    const int window = m->cost->work.window;
    const int64_t panel_rows = (int64_t)rf_panel_blocks(layout->pack->blocks) * RF_BLOCK_ROWS;
    for (int rank = 0; rank < layout->ring_size; rank++) m->queries[rank] = 0;
    for (int64_t i = 0; i < (int64_t)(1 + m->panels) * layout->ring_size; i++) m->pairs[i] = 0;
    for (int index = first_block; index < layout->pack->blocks; index++) {
        const rf_block block = layout->pack->at[index];
        const int64_t oldest = window > 0 ? block.position + block.rows / 2 - window : 0; /* for the middle query */
        double *pairs = m->pairs + layout->owner[index];
        m->queries[layout->owner[index]] += block.rows;
        pairs[0] += (double)rf_visible_pairs(0, block.rows, window);
        for (int turn = 0; turn < m->panels; turn++) {
            const int64_t start = rf_panel_at(turn, m->panels) * panel_rows;
            const int64_t keys = rf_min(start + panel_rows, block.position) - rf_max(start, oldest);
            if (keys > 0) pairs[(int64_t)(1 + turn) * layout->ring_size] += (double)(keys * block.rows);
        }
    }
}

/* Gives each rank amounts[ring_rank] * operations to do, once `not_before` has come. Returns when the last has done. */
static double compute(model *m, double not_before, const double *amounts, double operations, bool attention) {
    double last = 0;
    for (int rank = 0; rank < m->layout->ring_size; rank++) {
        const rf_capability *capability = &m->capabilities[rank];
        const double seconds =
            amounts[rank] * operations / (attention ? capability->attention : capability->projection);
        m->times[rank].compute += seconds;
        m->times[rank].end = fmax(m->times[rank].end, not_before) + seconds;
        last = fmax(last, m->times[rank].end);
    }
    return last;
}

/* A panel sets out when the one before it has arrived and all ranks have left its buffer. */
static void play_layer(model *m) {
    const rf_job_cost *cost = m->cost;
    double arrived = compute(m, 0, m->tokens, cost->kv_per_token, false);
    compute(m, 0, m->queries, cost->q_per_token, false);
    compute(m, 0, m->pairs, cost->work.per_pair, true);
    double vacated[RF_PANELS_IN_FLIGHT] = {0};
    for (int turn = 0; turn < m->panels; turn++) {
        double *slot = &vacated[turn % RF_PANELS_IN_FLIGHT];
        arrived = fmax(arrived, *slot) + m->gather[turn];
        *slot = compute(m, arrived, m->pairs + (int64_t)(1 + turn) * m->layout->ring_size, cost->work.per_pair, true);
    }
    compute(m, 0, m->queries, cost->work.per_token - cost->kv_per_token - cost->q_per_token, false);
}

static rf_status play(model *m, rf_link_rate link) {
    const rf_layout *layout = m->layout;
    const int size = rf_panel_blocks(layout->pack->blocks);
    m->panels = (int)rf_ceil_div(layout->pack->blocks, size);
    RF_TRY(RF_NEW(m->gather, m->panels));
    RF_TRY(RF_NEW(m->tokens, layout->ring_size));
    RF_TRY(RF_NEW(m->queries, layout->ring_size));
    RF_TRY(RF_NEW(m->pairs, (int64_t)(1 + m->panels) * layout->ring_size));
    for (int turn = 0; turn < m->panels; turn++) {
        const int first = rf_panel_at(turn, m->panels) * size;
        m->gather[turn] = gather_seconds(m, link, first, (int)rf_min(first + size, layout->pack->blocks));
    }

    count_work(m, 0);
    for (int rank = 0; rank < layout->ring_size; rank++) m->tokens[rank] = m->queries[rank];
    for (int layer = 0; layer < m->cost->layers - 1; layer++) play_layer(m);
    if (m->cost->head_per_token == 0) count_work(m, layout->pack->blocks - 1);
    play_layer(m);
    compute(m, 0, m->tokens, m->cost->head_per_token, false);
    return RF_OK;
}

rf_status rf_predict(const rf_layout *layout, const rf_job_cost *cost, const rf_capability *capabilities,
                     rf_link_rate link, rf_rank_time *times) {
    model m = {.layout = layout, .cost = cost, .capabilities = capabilities, .times = times};
    for (int rank = 0; rank < layout->ring_size; rank++) times[rank] = (rf_rank_time){0, 0};
    const rf_status status = play(&m, link);
    free(m.gather);
    free(m.tokens);
    free(m.queries);
    free(m.pairs);
    return status;
}
