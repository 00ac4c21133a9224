#include "runtime/pass.h"

#include "base/clock.h"
#include "base/sizes.h"
#include "kernels/ranges.h"
#include "model/prune.h"

/* A batch's plan weighs compute against links, and assumes these where nothing has been measured. */
static const struct {
    double operations; /* per second, of rank 0 */
    rf_link_rate link;
} typical[] = {{400e12, {25e9, 20e-6}}, {100e9, {1e9, 100e-6}}}; /* GPUs, CPUs */

rf_batch_plan rf_engine_batch_plan(const rf_engine *engine, rf_outputs outputs, rf_capability *capabilities) {
    const bool cpu = engine->device->on_host;
    const double scale = engine->measured ? 1 : typical[cpu].operations / engine->capabilities[0].attention;
    for (int ring_rank = 0; ring_rank < engine->ring_size; ring_rank++) {
        const rf_capability capability = engine->capabilities[engine->ring_order[ring_rank]];
        capabilities[ring_rank] =
            (rf_capability){scale * capability.attention, scale * capability.projection, capability.capacity};
    }
    return (rf_batch_plan){
        .job = {&engine->model->config, engine->device->dtype, NULL, engine->ring_size, outputs, engine->layout},
        .capabilities = capabilities,
        .link = typical[cpu].link,
        .attention_work = 1};
}

rf_status rf_pass_join(rf_engine *engine, const rf_task *task, const rf_sparsity *sparsity, rf_outputs outputs,
                       rf_pass *pass) {
    const int ring_rank = rf_engine_ring_rank(engine) - task->first_ring_rank;
    if (ring_rank < 0 || ring_rank >= task->ring_size) return RF_OK;
    pass->in_ring = true;
    pass->group = (rf_group){&engine->world, engine->ring_order + task->first_ring_rank, task->ring_size, ring_rank};
    RF_TRY(RF_NEW(pass->capabilities, task->ring_size));
    for (int other = 0; other < task->ring_size; other++)
        pass->capabilities[other] = engine->capabilities[pass->group.ranks[other]];
    pass->prefill = (rf_prefill){.config = &engine->model->config,
                                 .weights = &engine->weights,
                                 .layout = &pass->schedule.layout,
                                 .capabilities = pass->capabilities,
                                 .route = &pass->route,
                                 .sparsity = sparsity,
                                 .outputs = outputs};
    RF_TRY(rf_route_make(&pass->schedule.layout, ring_rank, &pass->route));
    RF_TRY(rf_prefill_open(&pass->prefill, engine->transport, pass->group.ranks));
    if (engine->warm || engine->device->on_host) return RF_OK;
    engine->warm = true;
    return rf_warm_up(&pass->prefill);
}

void rf_pass_forward(rf_engine *engine, rf_pass *pass, const rf_observer *observer) {
    if (observer->progress) observer->progress(observer->context, 0);
    if (!pass->in_ring) return;
    const double start = rf_now();
    rf_range_push("prefill");
    const rf_status status = rf_forward(&pass->prefill, observer);
    rf_range_pop();
    pass->seconds = rf_now() - start;
    if (status != RF_OK) engine->world.broken = true;
    rf_engine_conclude(engine, status);
}

void rf_pass_close(rf_pass *pass) {
    rf_prefill_close(&pass->prefill);
    free(pass->capabilities);
    rf_route_free(&pass->route);
    rf_schedule_free(&pass->schedule);
    rf_pack_free(&pass->pack);
}

/* Every rank comes to the same schedule, or the same refusal. */
static rf_status schedule_lone(const rf_engine *engine, rf_outputs outputs, rf_pass *pass) {
    rf_capability *capabilities = NULL;
    RF_TRY(RF_NEW(capabilities, engine->ring_size));
    rf_batch_plan batch_plan = rf_engine_batch_plan(engine, outputs, capabilities);
    batch_plan.sequences = &pass->lone;
    const rf_status status = rf_task_schedule(&batch_plan, &(rf_task){.ring_size = engine->ring_size, .count = 1},
                                              &pass->pack, &pass->schedule);
    free(capabilities);
    return status;
}

rf_status rf_pass_fits(rf_engine *engine, int tokens, rf_outputs outputs) {
    rf_pass pass = {.lone.tokens = tokens};
    const rf_status status = schedule_lone(engine, outputs, &pass);
    rf_pass_close(&pass);
    return status;
}

rf_status rf_pass_open(rf_engine *engine, const rf_prompt *prompt, const rf_sparsity *sparsity, rf_outputs outputs,
                       rf_pass *pass) {
    *pass = (rf_pass){.lone = {.ids = prompt->ids, .tokens = (int)prompt->count}};
    outputs.methods |= rf_sparsity_methods(sparsity);
    RF_TRY(rf_pruning_check(sparsity, &engine->model->config, outputs));
    RF_TRY(rf_agree(&engine->world, schedule_lone(engine, outputs, pass)));
    RF_TRY(rf_engine_load(engine));
    return rf_agree(&engine->world,
                    rf_pass_join(engine, &(rf_task){.ring_size = engine->ring_size}, sparsity, outputs, pass));
}

rf_status rf_pass_run(rf_engine *engine, rf_pass *pass, const rf_observer *observer) {
    rf_engine_conclude(engine, rf_barrier(&engine->world));
    rf_pass_forward(engine, pass, observer);
    return rf_agree(&engine->world, rf_engine_weights_unchanged(engine));
}

void rf_report_progress(const rf_engine *engine, const char *task, double done) {
    if (engine->world.rank == 0 && engine->callbacks.progress)
        engine->callbacks.progress(task, done, engine->callbacks.user);
}
