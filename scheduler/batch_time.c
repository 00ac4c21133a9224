#include "scheduler/batch_time.h"

#include <math.h>

#include "base/sizes.h"

rf_batch_load rf_batch_load_of(const rf_batch *batch, int item) {
    const rf_batch_item *it = &batch->items[item];
    const int64_t computed = (int64_t)ceil(it->tokens / RF_BLOCK_ROWS) + it->requests - 1;
    const double rows = rf_lesser(it->tokens, RF_BLOCK_ROWS);
    /* Without a cache, the last block's queries see up to twice the mean. */
    double keys = rf_lesser(2 * it->pairs / rf_greater(it->tokens, 1), (it->blocks - 0.5) * RF_BLOCK_ROWS);
    if (batch->cost.work.window > 0) keys = rf_lesser(keys, batch->cost.work.window);
    return (rf_batch_load){.requests = it->requests,
                           .blocks = it->blocks,
                           .computed = rf_max(rf_min(computed, it->blocks), 1),
                           .tokens = it->tokens,
                           .pairs = it->pairs,
                           .block_tokens = rows,
                           .block_pairs = rf_lesser(rows * keys, it->pairs)};
}

rf_batch_load rf_batch_load_join(const rf_batch_load *a, const rf_batch_load *b) {
    return (rf_batch_load){.requests = a->requests + b->requests,
                           .blocks = a->blocks + b->blocks,
                           .computed = a->computed + b->computed,
                           .tokens = a->tokens + b->tokens,
                           .pairs = a->pairs + b->pairs,
                           .block_tokens = rf_greater(a->block_tokens, b->block_tokens),
                           .block_pairs = rf_greater(a->block_pairs, b->block_pairs)};
}

void rf_batch_ring_widen(const rf_batch *batch, rf_batch_ring *ring) {
    const int rank = ring->first + ring->ring_size++;
    const rf_capability *capability = &batch->capabilities[rank];
    if (ring->ring_size == 2) ring->capacity = batch->most_blocks[ring->first];
    ring->capacity += ring->ring_size == 1 ? batch->most_alone[rank] : batch->most_blocks[rank];
    ring->attention += capability->attention;
    ring->projection += capability->projection;
    ring->fastest = rf_greater(ring->fastest, capability->projection);
    ring->slowest = rf_lesser(ring->slowest, capability->projection);
    ring->fastest_attention = rf_greater(ring->fastest_attention, capability->attention);
    ring->first_full = rf_lesser(ring->first_full, batch->most_blocks[rank] / capability->projection);
}

rf_batch_ring rf_batch_ring_at(const rf_batch *batch, int first, int ring_size) {
    rf_batch_ring ring = {.first = first, .slowest = INFINITY, .first_full = INFINITY};
    while (ring.ring_size < ring_size) rf_batch_ring_widen(batch, &ring);
    return ring;
}

static const double ROUNDING = 1e-9;

/* How much longer whole blocks take than blocks cut at will. The ring counts as a mix of its fastest rank and its
 * slowest, with the same summed speed, which is exact for two kinds. Time is in blocks of the fastest. */
static double stretch_by_blocks(const rf_batch_ring *ring, double blocks) {
    const double worth = ring->projection / ring->fastest, pace = ring->slowest / ring->fastest, ideal = blocks / worth;
    if (pace > 1 - ROUNDING) return ceil(ideal - ROUNDING) / ideal;
    const double slow = (ring->ring_size - worth) / (1 - pace), fast = ring->ring_size - slow,
                 each_slow = floor(ideal * pace);
    const double fewer = ceil((blocks - slow * each_slow) / fast - ROUNDING);
    const double more = rf_greater(ceil((blocks - slow * (each_slow + 1)) / fast - ROUNDING), (each_slow + 1) / pace);
    return rf_lesser(fewer, more) / ideal;
}

/* And how much longer it takes when ranks fill up, and leave their share to the others. */
static double stretch_by_memory(const rf_batch *batch, const rf_batch_ring *ring, double blocks) {
    const double ideal = blocks / ring->projection;
    if (ideal <= ring->first_full || blocks > (double)ring->capacity) return 1;
    for (double level = ideal;;) {
        double left = blocks, open_speed = 0;
        for (int rank = ring->first; rank < ring->first + ring->ring_size; rank++) {
            if (level * batch->capabilities[rank].projection < batch->most_blocks[rank])
                open_speed += batch->capabilities[rank].projection;
            else
                left -= batch->most_blocks[rank];
        }
        if (open_speed == 0 || left / open_speed <= level) return level / ideal;
        level = left / open_speed;
    }
}

/* One layer's keys and values, once round. The largest share of a panel, a block at least, paces each step. */
static double travel_seconds(const rf_batch *batch, const rf_batch_load *load, const rf_batch_ring *ring) {
    const double blocks = (double)load->blocks;
    const double rows = load->tokens + (double)(load->blocks - load->computed) * RF_BLOCK_ROWS;
    const double panels = rf_greater(rf_lesser(blocks, 8), rf_greater(sqrt(blocks) / 2, blocks / 128));
    const double share = rf_greater(ring->fastest / ring->projection, panels / rf_greater(blocks, 1));
    const double bytes = share * rows * batch->cost.row_bytes;
    return (ring->ring_size - 1) * (bytes / batch->link.bytes_per_second + panels * batch->link.latency);
}

/* `projecting`: seconds for one operation on every token. `attending` and `travelling`: seconds in one layer. */
static double all_layers(const rf_job_cost *cost, const rf_batch_load *load, double projecting, double attending,
                         double travelling) {
    const double before = cost->kv_per_token * projecting, during = cost->q_per_token * projecting + attending;
    const double after = (cost->work.per_token - cost->kv_per_token - cost->q_per_token) * projecting;
    const double last = cost->head_per_token > 0 ? 1 : rf_lesser((double)load->requests / (double)load->computed, 1);
    return cost->layers * before + (cost->layers - 1) * (rf_greater(during, travelling) + after) +
           rf_greater(last * during, travelling) + last * after + cost->head_per_token * projecting;
}

double rf_batch_ideal_seconds(const rf_batch *batch, const rf_batch_load *load, const rf_batch_ring *ring) {
    const double attending = load->pairs * batch->cost.work.per_pair / ring->attention;
    return all_layers(&batch->cost, load, load->tokens / ring->projection, attending, 0);
}

double rf_batch_seconds(const rf_batch *batch, const rf_batch_load *load, const rf_batch_ring *ring) {
    if (ring->ring_size == 1) return rf_batch_ideal_seconds(batch, load, ring);
    const double stretch = rf_greater(stretch_by_blocks(ring, (double)load->computed),
                                      stretch_by_memory(batch, ring, (double)load->blocks));
    const double tokens = rf_greater(stretch * load->tokens / ring->projection, load->block_tokens / ring->fastest);
    const double pairs =
        rf_greater(stretch * load->pairs / ring->attention, load->block_pairs / ring->fastest_attention);
    return all_layers(&batch->cost, load, tokens, pairs * batch->cost.work.per_pair, travel_seconds(batch, load, ring));
}
