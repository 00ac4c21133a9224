#include "calib/fit.h"

#include <math.h>
#include <string.h>

#include "base/random.h"
#include "base/sizes.h"

/* Quickselect: moves the k largest scores to the front, and the next largest to scores[k]. */
static void bring_forward(float *scores, int count, int k) {
    for (int low = 0, high = count - 1; low < high;) {
        const float pivot =
            scores[low + (int)(rf_random_bits((uint64_t)low, (uint64_t)high) % (unsigned)(high - low + 1))];
        int left = low;
        int right = high;
        while (left <= right) {
            while (scores[left] > pivot) left++;
            while (scores[right] < pivot) right--;
            if (left > right) break;
            const float swapped = scores[left];
            scores[left++] = scores[right];
            scores[right--] = swapped;
        }
        if (right < k) low = left;
        if (k < left) high = right;
    }
}

/* From the highest level down, each searches only what the one before kept. */
void rf_row_thresholds(float *scores, int count, const int32_t *keep, int levels, double *thresholds) {
    for (int level = levels - 1; level >= 0; level--) {
        const int k = keep[level];
        thresholds[level] = -INFINITY;
        if (count <= k) continue;
        bring_forward(scores, count, k);
        float last_kept = scores[0];
        for (int i = 1; i < k; i++) last_kept = fminf(last_kept, scores[i]);
        thresholds[level] = ((double)last_kept + scores[k]) / 2;
        count = k;
    }
}

rf_status rf_fit_open(const rf_config *config, const int32_t *keep, int levels, int length, int threads, rf_fit *fit) {
    const int blocks = (int)rf_ceil_div(length, RF_BLOCK_ROWS);
    *fit = (rf_fit){.threads = threads};
    fit->result = (rf_calibration){
        .levels = levels, .layers = config->layers, .heads = config->heads, .blocks = blocks, .length = length};
    memcpy(fit->result.keep, keep, (size_t)levels * sizeof *keep);
    RF_TRY(RF_NEW(fit->sums, (size_t)levels * rf_level_values(&fit->result)));
    RF_TRY(RF_NEW(fit->result.thresholds, (size_t)levels * rf_level_values(&fit->result)));
    return RF_NEW(fit->samples, blocks);
}

void rf_fit_free(rf_fit *fit) {
    rf_calibration_free(&fit->result);
    free(fit->sums);
    free(fit->samples);
    *fit = (rf_fit){0};
}

/* scores: [own blocks, heads, tiles]. Returns how many of them are NaN or +infinity. */
static int64_t add_rows(rf_fit *fit, const rf_route *route, int layer, float *scores, int tiles) {
    const rf_calibration *c = &fit->result;
    int64_t broken = 0;
#pragma omp parallel for num_threads(fit->threads) schedule(dynamic, 16) reduction(+ : broken)
    for (int64_t row = 0; row < (int64_t)route->own_blocks * c->heads; row++) {
        const int block = route->own[row / c->heads].position / RF_BLOCK_ROWS;
        const int count = block * RF_TILES_PER_BLOCK;
        float *below = scores + row * tiles;
        for (int tile = 0; tile < count; tile++) broken += !(below[tile] < INFINITY);
        if (broken) continue;

        double thresholds[RF_MAX_LEVELS];
        rf_row_thresholds(below, count, c->keep, c->levels, thresholds);
        double *sum = fit->sums + ((int64_t)layer * c->heads + row % c->heads) * c->blocks + block;
        for (int level = 0; level < c->levels; level++) sum[(size_t)level * rf_level_values(c)] += thresholds[level];
    }
    return broken;
}

rf_status rf_fit_layer(rf_fit *fit, const rf_prefill *prefill, int layer) {
    const rf_route *route = prefill->route;
    const rf_tile_scores device_scores = prefill->space.scores;
    const int64_t count = (int64_t)route->own_blocks * fit->result.heads * device_scores.tiles;
    for (int i = 0; layer == 0 && i < route->own_blocks; i++) fit->samples[route->own[i].position / RF_BLOCK_ROWS]++;
    if (count == 0) return RF_OK;

    float *scores = NULL;
    RF_TRY(RF_NEW(scores, count));
    rf_status status =
        prefill->device->ops->download(prefill->device, scores, device_scores.at, (size_t)count * sizeof(float));
    if (status == RF_OK && add_rows(fit, route, layer, scores, device_scores.tiles) > 0)
        status = rf_fail("layer %d's attention scores hold NaN or infinity.", layer);
    free(scores);
    return status;
}

/* Rank 0 carries the earlier samples' sums, and a block's owner adds the new one's. */
void rf_fit_begin_sample(rf_fit *fit, const rf_world *world) {
    if (world->rank == 0) return;
    memset(fit->sums, 0, rf_fit_values(fit) * sizeof *fit->sums);
    memset(fit->samples, 0, (size_t)fit->result.blocks * sizeof *fit->samples);
}

rf_status rf_fit_end_sample(rf_fit *fit, rf_world *world) {
    RF_TRY(rf_all_sum(world, fit->sums, rf_fit_values(fit), MPI_DOUBLE));
    return rf_all_sum(world, fit->samples, (size_t)fit->result.blocks, MPI_INT);
}

void rf_fit_finish(rf_fit *fit) {
    rf_calibration *c = &fit->result;
    for (size_t i = 0; i < rf_fit_values(fit); i++)
        c->thresholds[i] = (float)(fit->sums[i] / fit->samples[i % (size_t)c->blocks]);
}
