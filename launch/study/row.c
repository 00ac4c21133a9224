#include "launch/study/row.h"

#include <math.h>

#include "base/sizes.h"

const char *const rf_scaling_names[] = {"strong", "weak-tokens", "weak-work", NULL};

static const char *const statuses[] = {"ok", "too-long", "no-memory", NULL};
static const char *const checks[] = {"pass", "fail", "reference", NULL};

#define FIELD(field) .name = #field, .offset = offsetof(rf_row, field)

static const rf_column columns[] = {
    {FIELD(version), RF_WHOLE, .needed = true},
    {FIELD(model), RF_TEXT, .needed = true},
    {FIELD(weights), RF_TEXT, .needed = true, rf_weights_names},
    {FIELD(scaling), RF_TEXT, .needed = true, rf_scaling_names},
    {FIELD(length), RF_WHOLE, .needed = true},
    {FIELD(tokens), RF_WHOLE, .needed = true},
    {FIELD(subset), RF_NUMERAL, .needed = true},
    {FIELD(ranks), RF_WHOLE, .needed = true},
    {FIELD(attention), RF_TEXT, .needed = true},
    {FIELD(layout), RF_TEXT, .needed = true},
    {FIELD(status), RF_TEXT, .needed = true, statuses},
    {FIELD(seconds), RF_REAL},
    {FIELD(tokens_per_second), RF_REAL},
    {FIELD(tflops), RF_REAL},
    {FIELD(speedup), RF_REAL},
    {FIELD(ideal_speedup), RF_REAL},
    {FIELD(efficiency), RF_REAL},
    {FIELD(kept_share), RF_REAL},
    {FIELD(attention_seconds), RF_REAL},
    {FIELD(linear_seconds), RF_REAL},
    {FIELD(wait_seconds), RF_REAL},
    {FIELD(idle_seconds), RF_REAL},
    {FIELD(bytes_sent), RF_WHOLE},
    {FIELD(peak_bytes), RF_WHOLE},
    {FIELD(repeat_seconds), RF_TEXT},
    {FIELD(baseline), RF_NUMERAL},
    {FIELD(check), RF_TEXT, .choices = checks},
    {FIELD(check_error), RF_REAL},
    {FIELD(check_bound), RF_REAL},
    {FIELD(note), RF_TEXT},
    {FIELD(attention_used), RF_TEXT},
    {FIELD(calibration), RF_TEXT},
    {FIELD(input), RF_TEXT},
    {FIELD(fingerprint), RF_TEXT},
    {FIELD(weights_hash), RF_TEXT},
    {FIELD(rope), RF_TEXT},
    {FIELD(hardware), RF_TEXT, .needed = true, rf_hardware_names},
    {FIELD(devices), RF_TEXT, .needed = true},
    {FIELD(hosts), RF_WHOLE},
    {FIELD(threads), RF_WHOLE},
    {FIELD(dtype), RF_TEXT},
    {FIELD(kernel), RF_TEXT},
    {FIELD(transport), RF_TEXT},
    {FIELD(started), RF_TEXT},
    {FIELD(job_id), RF_NUMERAL},
    {FIELD(ringfill), RF_TEXT},
    {FIELD(commit), RF_TEXT},
    {FIELD(libraries), RF_TEXT},
    {0},
};

/* What the table and the figures show of a case that ran. */
static const rf_column figures[] = {
    {FIELD(seconds)},           {FIELD(tokens_per_second)}, {FIELD(tflops)},
    {FIELD(speedup)},           {FIELD(efficiency)},        {FIELD(kept_share)},
    {FIELD(attention_seconds)}, {FIELD(linear_seconds)},    {FIELD(wait_seconds)},
    {FIELD(idle_seconds)},      {FIELD(peak_bytes)},
};

static rf_status refuse_empty(const char *column) {
    return rf_refuse("a case that ran has no %s. If the row was cut short, remove it.", column);
}

static rf_status check_row(void *cells) {
    const rf_row *row = cells;
    if (row->ranks < 1 || row->length < 1 || row->tokens < 1)
        return rf_refuse("ranks, length and tokens must be above zero.");
    if (!rf_was_measured(row)) return RF_OK;
    for (size_t i = 0; i < RF_COUNT(figures); i++)
        if (isnan(*rf_number_in(row, &figures[i]))) return refuse_empty(figures[i].name);
    if (!row->baseline[0]) return refuse_empty("baseline");
    if (!row->check[0]) return refuse_empty("check");
    if (row->seconds == 0 || row->tokens_per_second == 0 || row->tflops == 0)
        return rf_refuse("seconds, tokens_per_second and tflops must be above zero. Save them with more decimals.");
    return RF_OK;
}

const rf_table_format rf_study_format = {.command = "bench prefill",
                                         .landmark = "tokens_per_second",
                                         .version = 1,
                                         .row_bytes = sizeof(rf_row),
                                         .columns = columns,
                                         .check = check_row};
