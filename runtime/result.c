#include "runtime/result.h"

#include <math.h>

#include "base/sizes.h"

/* An rf_result and all that it points to. */
typedef struct {
    rf_result public;
    rf_reply *replies;
    rf_rank_totals *all_totals;
    rf_rank_result *ranks;
    rf_sparsity_name attention;
    rf_path calibration;
    rf_label hash;
} owned_result;

rf_status rf_result_new(const rf_engine *engine, int requests, rf_result **result) {
    owned_result *owned = NULL;
    RF_TRY(RF_NEW(owned, 1));
    *result = &owned->public;
    RF_TRY(RF_NEW(owned->all_totals, engine->world.size));
    RF_TRY(RF_NEW(owned->ranks, engine->world.size));
    RF_TRY(RF_NEW(owned->replies, requests));
    owned->public = (rf_result){
        .device = engine->device->on_host ? "cpu" : "cuda",
        .dtype = rf_dtype_name(engine->device->dtype),
        .kernel = engine->device->kernel,
        .transport = engine->transport->ops->name,
        .layout = rf_layout_names[engine->layout],
        .vocabulary = engine->model->config.vocabulary,
        .request_count = requests,
        .requests = owned->replies,
        .rank_count = engine->world.size,
        .ranks = owned->ranks,
    };
    return RF_OK;
}

rf_reply *rf_result_replies(rf_result *result) { return ((owned_result *)result)->replies; }

double rf_result_linear_seconds(const rf_result *result) {
    double seconds = 0;
    for (int rank = 0; rank < result->rank_count; rank++)
        seconds += ((const owned_result *)result)->all_totals[rank].linear_seconds;
    return seconds;
}

void rf_result_free(rf_result *result) {
    owned_result *owned = (owned_result *)result;
    if (!owned) return;
    for (int i = 0; i < result->request_count; i++) rf_reply_free(&owned->replies[i]);
    free((void *)result->cached_attention);
    free(owned->replies);
    free(owned->all_totals);
    free(owned->ranks);
    free(owned);
}

rf_status rf_totals_add(rf_rank_totals *totals, const rf_pass *pass) {
    const rf_prefill *prefill = &pass->prefill;
    const rf_config *config = prefill->config;
    const double *seconds = prefill->ring.timeline.seconds;
    rf_rank_result *rank = &totals->rank;
    rf_tile_counts tiles;
    RF_TRY(prefill->device->ops->download(prefill->device, &tiles, prefill->space.counts, sizeof tiles));
    rank->seconds += pass->seconds;
    for (int activity = RF_PROJECTING; activity < RF_WAITING; activity++) rank->compute_seconds += seconds[activity];
    totals->select_seconds += seconds[RF_SELECTING];
    totals->linear_seconds += seconds[RF_PROJECTING] + seconds[RF_IN_MLP] + seconds[RF_IN_HEAD];
    rank->wait_seconds += seconds[RF_WAITING];
    rank->bytes_sent += prefill->ring.bytes_sent;
    rank->tiles_scored += tiles.scored;
    rank->tiles_kept += tiles.kept;
    for (const rf_block *block = pass->route.queries; block < pass->route.queries + pass->route.query_blocks; block++) {
        rank->tokens += block->rows;
        for (int layer = 0; layer < config->layers; layer++)
            totals->tiles_causal += (uint64_t)(config->heads * rf_block_tiles(*block, config->windows[layer]));
    }
    return RF_OK;
}

/* A rank's speed at a layer's mix of work, so that attention and projections come down to one number. */
static double speed_of(const rf_engine *engine, int rank, int tokens) {
    const rf_work work = rf_layer_work(&engine->model->config);
    return 1 / rf_block_seconds(&work, &engine->capabilities[rank], (rf_block){.rows = tokens});
}

static void sum_up(const rf_method_setup *method, owned_result *owned) {
    rf_result *job = &owned->public;
    owned->attention = rf_sparsity_describe(&method->sparsity);
    owned->calibration = method->calibration;
    owned->hash = method->hash;
    job->attention = owned->attention.text;
    job->calibration = method->calibration.text[0] ? owned->calibration.text : NULL;
    job->calibration_hash = job->calibration ? owned->hash.text : NULL;
    for (int i = 0; i < job->request_count; i++)
        job->tokens += owned->replies[i].resumed ? 0 : owned->replies[i].tokens;
    for (int rank = 0; rank < job->rank_count; rank++) {
        const rf_rank_totals *totals = &owned->all_totals[rank];
        owned->ranks[rank] = totals->rank;
        job->prefill_seconds = fmax(job->prefill_seconds, totals->rank.seconds);
        job->select_seconds = fmax(job->select_seconds, totals->select_seconds);
        job->generate_seconds = fmax(job->generate_seconds, totals->generate_seconds);
        job->tiles_causal += totals->tiles_causal;
        job->tiles_scored += totals->rank.tiles_scored;
        job->tiles_kept += totals->rank.tiles_kept;
    }
}

rf_status rf_result_finish(rf_engine *engine, int root, rf_rank_totals mine, const rf_method_setup *method, int longest,
                           rf_result *result) {
    rf_world *world = &engine->world;
    owned_result *owned = (owned_result *)result;
    mine.rank.threads = engine->threads;
    mine.rank.speed = speed_of(engine, world->rank, longest) / speed_of(engine, 0, longest);
    mine.rank.peak_bytes = engine->device->peak_bytes;
    snprintf(mine.rank.host, sizeof mine.rank.host, "%s", world->members[world->rank].host);
    snprintf(mine.rank.device, sizeof mine.rank.device, "%s", engine->device->name);
    RF_TRY(rf_all_gather(world, &mine, owned->all_totals, sizeof mine));
    RF_TRY(rf_replies_broadcast(world, root, owned->replies, result->request_count, result->vocabulary));
    result->load_seconds = engine->load_seconds;
    sum_up(method, owned);
    return RF_OK;
}

static rf_status read_pass(const rf_engine *engine, const rf_pass *pass, rf_rank_totals *mine, rf_reply *reply) {
    RF_TRY(rf_replies_gather(pass, true, reply));
    RF_TRY(rf_totals_add(mine, pass));
    return rf_reply_check(reply, engine->device->dtype);
}

rf_status rf_collect_result(rf_engine *engine, const rf_pass *pass, const rf_method_setup *method, rf_result **result) {
    rf_rank_totals mine = {0};
    RF_TRY(rf_agree(&engine->world, rf_result_new(engine, 1, result)));
    RF_TRY(
        rf_agree(&engine->world, pass->in_ring ? read_pass(engine, pass, &mine, rf_result_replies(*result)) : RF_OK));
    return rf_result_finish(engine, engine->ring_order[0], mine, method, pass->pack.longest, *result);
}
