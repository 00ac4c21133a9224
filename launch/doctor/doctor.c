#include "launch/doctor/doctor.h"

#include <stdio.h>

#include "base/sizes.h"
#include "runtime/engine.h"

enum { EARLIER_BLOCKS = 3, QUERY_ROWS = 100 };

/* For GPUs, four panels of the size that Llama-3.1-8B sends at 128K tokens. Links between CPUs can be far slower. */
static const rf_link_test GPU_LINK_TEST = {.bytes = (size_t)64 << 20, .timed_passes = 3};
static const rf_link_test CPU_LINK_TEST = {.bytes = (size_t)8 << 20, .timed_passes = 3};

static rf_status examine_rank(rf_device *device, rf_rank_facts *facts) {
    *facts = (rf_rank_facts){.versions = rf_read_versions(), .network = rf_read_host_network()};
    snprintf(facts->device, sizeof facts->device, "%s", device->name);
    snprintf(facts->uuid, sizeof facts->uuid, "%s", device->uuid);
    snprintf(facts->kernel, sizeof facts->kernel, "%s", device->kernel);
    snprintf(facts->warning, sizeof facts->warning, "%s", device->warning);
    for (int head_dim = 64; head_dim <= 128; head_dim *= 2)
        RF_TRY(rf_check_attention(device, head_dim, QUERY_ROWS, EARLIER_BLOCKS, &facts->kernels));
    return rf_check_operations(device, QUERY_ROWS, &facts->kernels);
}

static rf_status make_room(rf_examination *examination) {
    RF_TRY(RF_NEW(examination->facts, examination->ranks));
    return RF_NEW(examination->links, examination->ranks);
}

static rf_status examine(rf_engine *engine, rf_examination *examination) {
    rf_world *world = &engine->world;
    rf_rank_facts mine;
    RF_TRY(rf_agree(world, make_room(examination)));
    RF_TRY(rf_agree(world, examine_rank(engine->device, &mine)));
    return rf_all_gather(world, &mine, examination->facts, sizeof mine);
}

rf_status rf_examine_ranks(rf_engine *engine, rf_examination *examination) {
    const int ranks = engine->world.size;
    *examination = (rf_examination){.ranks = ranks,
                                    .transport = engine->transport->ops->name,
                                    .members = engine->world.members,
                                    .places = engine->places,
                                    .link_count = ranks > 1 ? ranks : 0};
    return rf_engine_conclude(engine, examine(engine, examination));
}

rf_status rf_examine_links(rf_engine *engine, rf_examination *examination) {
    if (examination->link_count == 0) return RF_OK;
    const rf_link_test test = engine->device->on_host ? CPU_LINK_TEST : GPU_LINK_TEST;
    rf_status status = rf_check_links(engine->transport, engine->ring->order, test, examination->links);
    if (status == RF_OK) status = rf_mpi_uses_tcp(&engine->world, &examination->mpi_over_tcp);
    return rf_engine_conclude(engine, status);
}

void rf_examination_free(rf_examination *examination) {
    free(examination->facts);
    free(examination->links);
    *examination = (rf_examination){0};
}
