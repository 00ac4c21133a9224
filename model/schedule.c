#include "model/schedule.h"

#include <math.h>

#include "base/sizes.h"
#include "base/text.h"

rf_work rf_layer_work(const rf_config *config) {
    const double q_width = (double)config->heads * config->head_dim;
    const double kv_width = (double)config->kv_heads * config->head_dim;
    int window = config->windows[0];
    for (int layer = 1; layer < config->layers && window > 0; layer++)
        window = config->windows[layer] > 0 ? (int)rf_max(window, config->windows[layer]) : 0;
    return (rf_work){2.0 * config->hidden * (2 * q_width + 2 * kv_width + 3.0 * config->mlp), 4 * q_width, window};
}

rf_job_cost rf_cost_of(const rf_job *job, double attention_work) {
    const rf_config *config = job->config;
    const double per_head = 2.0 * config->hidden * config->head_dim;
    rf_work work = rf_layer_work(config);
    work.per_pair *= attention_work;
    return (rf_job_cost){
        .work = work,
        .layers = config->layers,
        .kv_per_token = 2 * config->kv_heads * per_head,
        .q_per_token = config->heads * per_head,
        .head_per_token = job->outputs.logprobs ? 2.0 * config->hidden * config->vocabulary : 0,
        .row_bytes = (double)rf_kv_row_bytes(config, job->dtype),
    };
}

size_t rf_workspace_bytes(const rf_config *config, const rf_workspace_shape *shape) {
    rf_workspace space;
    return rf_workspace_carve(config, shape, NULL, &space);
}

int rf_most_blocks(const rf_config *config, rf_workspace_shape shape, double capacity) {
    int fits = 0;
    for (int too_many = shape.blocks + 1; too_many - fits > 1;) {
        shape.own_blocks = fits + (too_many - fits) / 2;
        shape.own_rows = shape.own_blocks * RF_BLOCK_ROWS;
        if ((double)rf_workspace_bytes(config, &shape) <= capacity)
            fits = shape.own_blocks;
        else
            too_many = shape.own_blocks;
    }
    return fits;
}

rf_status rf_schedule_make(const rf_job *job, const rf_capability *capabilities, rf_schedule *schedule) {
    const rf_pack *pack = job->pack;
    *schedule = (rf_schedule){0};
    int *most = NULL;
    RF_TRY(RF_NEW(schedule->shapes, job->ring_size));
    RF_TRY(RF_NEW(most, job->ring_size));
    for (int ring_rank = 0; ring_rank < job->ring_size; ring_rank++) {
        schedule->shapes[ring_rank] = rf_shape_of(pack, job->dtype, job->ring_size, job->outputs);
        most[ring_rank] = rf_most_blocks(job->config, schedule->shapes[ring_rank], capabilities[ring_rank].capacity);
    }
    const rf_work work = rf_layer_work(job->config);
    const rf_status status =
        rf_layout_make(job->layout, pack, job->ring_size, &work, capabilities, most, &schedule->layout);
    free(most);
    RF_TRY(status);
    for (int index = 0; index < pack->blocks; index++) {
        rf_workspace_shape *shape = &schedule->shapes[schedule->layout.owner[index]];
        shape->own_blocks++;
        shape->own_rows += pack->at[index].rows;
        shape->cached_blocks += index < rf_cached_blocks(pack);
    }
    return RF_OK;
}

void rf_schedule_free(rf_schedule *schedule) {
    rf_layout_free(&schedule->layout);
    free(schedule->shapes);
    *schedule = (rf_schedule){0};
}

static rf_status refuse(const rf_job *job, double need, double capacity, double least_capacity) {
    if (capacity < 0)
        return rf_refuse(
            "the weights do not fit: a rank's memory is %s short. Every rank holds the whole model, so more ranks "
            "would not help. Use a smaller model or larger devices.",
            rf_byte_size((uint64_t)-capacity).text);
    const rf_block last = job->pack->at[job->pack->blocks - 1];
    rf_set_error("%s tokens do not fit on %d rank%s: one would need %s beside the weights, and has %s.",
                 rf_grouped(last.row + last.rows).text, job->ring_size, job->ring_size > 1 ? "s" : "",
                 rf_byte_size((uint64_t)need).text, rf_byte_size((uint64_t)capacity).text);
    /* A zigzag's two runs may each be a block above their mean. */
    const rf_workspace_shape shape = rf_shape_of(job->pack, job->dtype, 2, job->outputs);
    const int each = rf_most_blocks(job->config, shape, least_capacity) - (job->layout == RF_ZIGZAG ? 2 : 0);
    if (each < 1) return rf_refuse("%s No number of such ranks would do: shorten the prompt.", rf_last_error());
    return rf_refuse("%s %s ranks would do, each with as much memory as the smallest of these.", rf_last_error(),
                     rf_grouped(rf_max(rf_ceil_div(shape.blocks, each), 2)).text);
}

rf_status rf_schedule_check(const rf_job *job, const rf_capability *capabilities, const rf_schedule *schedule) {
    int worst = 0;
    double worst_excess = -INFINITY, least_capacity = INFINITY;
    for (int ring_rank = 0; ring_rank < job->ring_size; ring_rank++) {
        const double excess =
            (double)rf_workspace_bytes(job->config, &schedule->shapes[ring_rank]) - capabilities[ring_rank].capacity;
        if (excess > worst_excess) {
            worst = ring_rank;
            worst_excess = excess;
        }
        least_capacity = fmin(least_capacity, capabilities[ring_rank].capacity);
    }
    if (worst_excess <= 0) return RF_OK;
    const double capacity = capabilities[worst].capacity;
    return refuse(job, capacity + worst_excess, least_capacity < 0 ? least_capacity : capacity, least_capacity);
}
