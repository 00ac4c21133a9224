/* The operations of kernels/selection.h. One thread does all of a block of a head. */
#include <omp.h>
#include <string.h>

#include "base/sizes.h"
#include "kernels/cpu/cpu.h"

/* x: the run's first token. */
static void summarize_run(const rf_summary *call, float *restrict out, const float *restrict x, int tokens) {
    const int64_t dim = call->head_dim;
    if (call->kind == RF_MEAN) {
        memset(out, 0, (size_t)dim * sizeof(float));
        for (int i = 0; i < tokens; i++)
            for (int c = 0; c < dim; c++) out[c] += x[i * call->x.row_stride + c];
        for (int c = 0; c < dim && tokens > 0; c++) out[c] /= (float)tokens;
        return;
    }
    if (tokens < call->run) memset(out, 0, (size_t)(call->run * dim) * sizeof(float));
    for (int i = 0; i < tokens; i++)
        memcpy(out + (call->kind == RF_REVERSED ? call->run - 1 - i : i) * dim, x + i * call->x.row_stride,
               (size_t)dim * sizeof(float));
}

rf_status rf_cpu_summarize(rf_device *device, const rf_summary *call) {
    const int runs = RF_BLOCK_ROWS / call->run, width = call->head_dim * (call->kind == RF_MEAN ? 1 : call->run);
#pragma omp parallel for collapse(2) num_threads(rf_cpu_of(device)->threads)
    for (int b = 0; b < call->blocks.count; b++) {
        for (int head = 0; head < call->x.heads; head++) {
            const rf_block block = call->blocks.at[b];
            const float *x = (const float *)call->x.data + head * call->x.head_stride;
            float *out = (float *)call->out + rf_grouped_row(call->blocks.count, call->group, b, head) * runs * width;
            for (int first = 0; first < RF_BLOCK_ROWS; first += call->run, out += width)
                summarize_run(call, out, x + (block.row + rf_min(first, block.rows)) * call->x.row_stride,
                              (int)rf_min(call->run, block.rows - first));
        }
    }
    return RF_OK;
}

/* row: [key blocks, runs], a copy of the logits of the run at a position. */
static void hide_unseen(const rf_weighing *call, float *row, int position) {
    const int run = call->run;
    for (const rf_block *keys = call->keys.at; keys < call->keys.at + call->keys.count; keys++) {
        const bool sees_all =
            rf_run_sees(position, keys->position, run, call->window) && keys->position + RF_BLOCK_ROWS <= position;
        for (int i = 0; !sees_all && i < RF_BLOCK_ROWS / run; i++)
            if (!rf_run_sees(position, keys->position + i * run, run, call->window)) row[i] = -INFINITY;
        row += RF_BLOCK_ROWS / run;
    }
}

rf_status rf_cpu_weigh_tiles(rf_device *device, const rf_weighing *call) {
    rf_cpu *cpu = rf_cpu_of(device);
    const int runs = RF_BLOCK_ROWS / call->run, tiles = call->keys.count * RF_TILES_PER_BLOCK;
    const int64_t cols = (int64_t)call->keys.count * runs, capacity = rf_round_up(cols, 64);
    RF_TRY(rf_cpu_reserve(cpu, (size_t)(cpu->threads * capacity) * sizeof(float)));
#pragma omp parallel for num_threads(cpu->threads)
    for (int64_t r = 0; r < (int64_t)call->queries.count * call->heads * runs; r++) {
        float *row = (float *)cpu->scratch.data + omp_get_thread_num() * capacity,
              *weights = call->weights + r * call->tiles;
        memcpy(row, call->logits + r * cols, (size_t)cols * sizeof(float));
        hide_unseen(call, row, call->queries.at[r / runs / call->heads].position + (int)(r % runs) * call->run);
        cpu->simd->log_sums(row, tiles, RF_TILE_KEYS / call->run, call->scale);
        for (int t = 0; t < tiles; t++)
            weights[call->keys.at[t / RF_TILES_PER_BLOCK].position / RF_TILE_KEYS + t % RF_TILES_PER_BLOCK] = row[t];
    }
    return RF_OK;
}

rf_status rf_cpu_tile_mass(rf_device *device, const rf_massing *call) {
    const rf_cpu *cpu = rf_cpu_of(device);
#pragma omp parallel for num_threads(cpu->threads) schedule(static, 1)
    for (int64_t row = 0; row < (int64_t)call->queries.count * call->heads; row++) {
        const rf_block block = call->queries.at[row / call->group % call->queries.count];
        const int first = rf_first_tile(block.position, call->window), runs = (int)rf_ceil_div(block.rows, call->run);
        const int count = block.position / RF_TILE_KEYS + RF_TILES_PER_BLOCK - first;
        const float *weights = call->weights + row * (RF_BLOCK_ROWS / call->run) * call->tiles + first;
        float *mass = call->mass + row * call->tiles + first;
        memset(mass, 0, (size_t)count * sizeof(float));
        for (int64_t r = 0; r < runs; r++)
            cpu->simd->add_softmax(mass, weights + r * call->tiles, count, 1 / (float)runs);
    }
    return RF_OK;
}

static void swap(uint64_t *a, uint64_t *b) {
    const uint64_t was = *a;
    *a = *b;
    *b = was;
}

/* A quickselect. It moves the ranks to drop to the front and returns their number. costs: by tile, or NULL for ones. */
static int drop_worst(uint64_t *ranks, int count, const float *costs, double budget) {
    int dropped = 0;
    while (dropped < count) {
        swap(&ranks[(dropped + count) / 2], &ranks[count - 1]);
        const uint64_t pivot = ranks[count - 1];
        int end = dropped;
        double cost = 0;
        for (int i = dropped; i < count; i++) {
            if (ranks[i] > pivot) continue;
            cost += costs ? costs[(uint32_t)ranks[i]] : 1;
            swap(&ranks[i], &ranks[end++]);
        }
        if (cost <= budget) {
            budget -= cost;
            dropped = end;
        } else {
            count = end - 1;
        }
    }
    return dropped;
}

static void list_row(const rf_ranking *call, int block, int head, uint64_t *ranks) {
    const int position = call->queries.at[block].position;
    const rf_candidates among = rf_candidates_of(call, position);
    const float *scores = call->scores + rf_grouped_row(call->queries.count, call->group, block, head) * call->tiles;
    const uint8_t *marks = rf_marks_of(call, head);
    int count = 0;
    for (int tile = among.first; tile < among.end; tile++) {
        uint32_t bits;
        memcpy(&bits, &scores[tile], sizeof bits);
        if (!marks || rf_marked(marks, position, tile)) ranks[count++] = rf_rank_of(bits, tile);
    }

    /* List the band, and then all the marked tiles or, without marks, those that are not dropped. */
    uint32_t *list = call->list + ((int64_t)block * call->heads + head) * call->words;
    for (int word = 0; word < call->words; word++) list[word] = rf_band_word(call->band, position, word);
    const int dropped = marks ? 0 : drop_worst(ranks, count, call->by_mass ? scores : NULL, among.allowance);
    for (int i = dropped; i < count; i++) list[(uint32_t)ranks[i] / 32] |= 1U << ranks[i] % 32;
}

rf_status rf_cpu_list_best(rf_device *device, const rf_ranking *call) {
    rf_cpu *cpu = rf_cpu_of(device);
    RF_TRY(rf_cpu_reserve(cpu, (size_t)cpu->threads * (size_t)call->tiles * sizeof(uint64_t)));
#pragma omp parallel for collapse(2) num_threads(cpu->threads) schedule(static, 1)
    for (int block = 0; block < call->queries.count; block++)
        for (int head = 0; head < call->heads; head++)
            list_row(call, block, head, (uint64_t *)cpu->scratch.data + (int64_t)omp_get_thread_num() * call->tiles);
    return RF_OK;
}
