#include <math.h>

#include "dist/links.h"
#include "launch/cli/bench_flags.h"
#include "launch/cli/commands.h"
#include "launch/cli/console.h"
#include "launch/cli/job_flags.h"
#include "launch/cli/process.h"
#include "launch/study/subset.h"

typedef struct {
    rf_counts lengths;
    rf_list subsets;
    int row_bytes, repeats;
    json_t *rows; /* NULL for a table */
} bench;

static void show(const bench *b, const rf_subset *subset, const rf_traffic *t) {
    const double bandwidth = t->bytes_per_rank / t->seconds;
    if (b->rows) {
        json_array_append_new(
            b->rows,
            json_pack("{ss si si ss si sf sf sf so sI}", "subset", subset->name.text, "ranks", subset->ring_size,
                      "hosts", subset->hosts, "devices", subset->devices, "tokens", t->tokens, "message_bytes",
                      t->message_bytes, "bytes_per_rank", t->bytes_per_rank, "seconds", t->seconds, "bytes_per_second",
                      rf_json_number(bandwidth), "wrong_words", (json_int_t)t->wrong_words));
        return;
    }
    printf("%10s %11s %11s %10.3f %14.2f %6s  %s\n", rf_grouped(t->tokens).text,
           rf_byte_size((uint64_t)t->message_bytes).text, rf_byte_size((uint64_t)t->bytes_per_rank).text,
           1e3 * t->seconds, bandwidth / 1e9, rf_grouped(t->wrong_words).text, subset->devices);
    fflush(stdout);
}

static rf_status check_flags(rf_engine *engine, const bench *b, rf_subsets *subsets) {
    rf_world *world = &engine->world;
    RF_TRY(rf_agree_on(world, "--row-bytes", rf_grouped(b->row_bytes).text));
    RF_TRY(rf_agree_on(world, "--repeats", rf_grouped(b->repeats).text));
    RF_TRY(rf_agree_on(world, "the number of lengths", rf_grouped(b->lengths.count).text));
    for (int i = 0; i < b->lengths.count; i++)
        RF_TRY(rf_agree_on(world, "--length", rf_grouped(b->lengths.at[i]).text));
    if (b->row_bytes % 8 != 0) return rf_refuse("--row-bytes must be a multiple of 8, not %d.", b->row_bytes);
    if (world->size == 1) return rf_refuse("a ring needs two ranks or more. Start it with mpirun -np N, or srun.");
    RF_TRY(rf_subsets_open(engine, rf_list_text(&b->subsets), world->size, subsets));
    for (const rf_subset *subset = subsets->at; subset < subsets->at + subsets->count; subset++)
        if (subset->ring_size == 1) return rf_refuse("--ranks %s is one rank, which sends nothing.", subset->name.text);
    return RF_OK;
}

static rf_status time_all(rf_engine *engine, const bench *b, rf_subsets *subsets) {
    RF_TRY(check_flags(engine, b, subsets));
    const char *transport = engine->transport->ops->name;
    if (rf_process_speaks() && !b->rows)
        printf("one layer's keys and values, at %s a token, over %s\n%10s %11s %11s %10s %14s %6s  %s\n",
               rf_byte_size((uint64_t)b->row_bytes).text, transport, "tokens", "message", "rank sends", "ms",
               "GB/s per rank", "wrong", "ranks");
    int64_t wrong = 0;
    for (const rf_subset *subset = subsets->at; subset < subsets->at + subsets->count; subset++) {
        rf_rank(engine, subset);
        for (int i = 0; i < b->lengths.count; i++) {
            rf_traffic traffic = {.tokens = (int)b->lengths.at[i], .row_bytes = b->row_bytes, .repeats = b->repeats};
            RF_TRY(rf_time_traffic(engine->transport, engine->ring_order, engine->ring_size, &traffic));
            if (rf_process_speaks()) show(b, subset, &traffic);
            wrong += traffic.wrong_words;
        }
    }
    if (rf_process_speaks() && b->rows)
        RF_TRY(rf_console_json(json_pack("{si ss si sO}", "schema", 1, "transport", transport, "row_bytes",
                                         b->row_bytes, "rows", b->rows)));
    if (wrong == 0) return RF_OK;
    return rf_fail("the ring delivered %s wrong words. `ringfill doctor` names the link.", rf_grouped(wrong).text);
}

rf_status rf_bench_ring_command(int argc, char **argv) {
    rf_job_flags flags;
    rf_job_flags_init(&flags);
    rf_drop_flag(flags.model, "--model");
    rf_drop_flag(flags.model, "--rope-scaling");
    const char *const unused[] = {"--dtype", "--kernel", "--threads", "--layout", "--speeds", NULL};
    for (const char *const *name = unused; *name; name++) rf_drop_flag(flags.engine, *name);
    bench b = {.row_bytes = 4096, .repeats = 5};
    const rf_flag own[] = {
        {"--length", "N,N...", rf_add_counts, &b.lengths, "tokens (2K,8K,32K,128K)"},
        {"--row-bytes", "N", rf_set_count, &b.row_bytes, "a token's keys and values; Llama-3.1-8B has 4K"},
        {"--ranks", "SUBSET,SUBSET...", rf_add_items, &b.subsets, "as in 4 or h100:2+a6000:2; by default all"},
        {"--repeats", "N", rf_set_count, &b.repeats, "timings, of which the median counts (5)"},
        {0},
    };
    const rf_usage usage = {"bench ring",
                            "Times the transport alone, on a prefill's traffic, and checks what arrives.",
                            {own, flags.model, flags.engine}};
    RF_TRY(rf_process_agree(usage.command, rf_parse_flags(&usage, argc, argv)));
    if (b.lengths.count == 0) b.lengths = (rf_counts){4, {2 << 10, 8 << 10, 32 << 10, 128 << 10}};

    rf_engine *engine = NULL;
    rf_subsets subsets = {0};
    RF_TRY(rf_engine_open_bare(MPI_COMM_WORLD, &flags.options, &engine));
    b.rows = flags.json ? json_array() : NULL;
    const rf_status status = rf_engine_conclude(engine, time_all(engine, &b, &subsets));
    json_decref(b.rows);
    rf_subsets_close(engine, &subsets);
    rf_close(engine);
    return status;
}
