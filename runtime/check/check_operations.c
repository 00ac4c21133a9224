/* The operations round attention, each against its formula in float64. */
#include <math.h>

#include "base/sizes.h"
#include "kernels/reference.h"
#include "runtime/check/mirror.h"

enum { WIDTH = 64, HALF = WIDTH / 2, FARTHEST_POSITION = 1000000 };
static const float EPS = 1e-5F;

typedef struct {
    rf_tensor wide, gain, x, up, weight, angles; /* inputs */
    int32_t *ids, *positions;
    double *frequencies;
    rf_tensor embedded, normed, projected, rotated, gated, scores; /* outputs */
} scene;

static scene lay_out(rf_arena *arena, rf_dtype dtype, int rows) {
    scene in;
    rf_tensor *const in_fp32[] = {&in.wide, &in.angles, &in.embedded};
    rf_tensor *const in_dtype[] = {&in.x, &in.up, &in.normed, &in.projected, &in.rotated, &in.gated};
    for (size_t i = 0; i < RF_COUNT(in_fp32); i++) *in_fp32[i] = rf_arena_matrix(arena, RF_F32, rows, WIDTH);
    for (size_t i = 0; i < RF_COUNT(in_dtype); i++) *in_dtype[i] = rf_arena_matrix(arena, dtype, rows, WIDTH);
    in.gain = rf_arena_matrix(arena, RF_F32, 1, WIDTH);
    in.weight = rf_arena_matrix(arena, dtype, WIDTH, WIDTH);
    in.scores = rf_arena_matrix(arena, RF_F32, rows, 1);
    in.ids = rf_arena_take(arena, (size_t)rows * sizeof *in.ids);
    in.positions = rf_arena_take(arena, (size_t)rows * sizeof *in.positions);
    in.frequencies = rf_arena_take(arena, HALF * sizeof *in.frequencies);
    return in;
}

static void fill(const scene *in) {
    rf_draw(in->wide, 1, 3);
    rf_draw(in->gain, 2, 1);
    rf_draw(in->up, 3, 1);
    rf_draw(in->weight, 4, 0.125F);
    const rf_tensor copies_of_x[] = {in->x, in->rotated, in->gated}; /* the last two are changed in place */
    for (size_t i = 0; i < RF_COUNT(copies_of_x); i++) rf_draw(copies_of_x[i], 5, 1);
    for (int row = 0; row < in->x.rows; row++) {
        in->ids[row] = 7 * row % WIDTH;
        in->positions[row] = FARTHEST_POSITION / (row + 1);
    }
    for (int c = 0; c < HALF; c++) in->frequencies[c] = pow(1e4, -(double)c / HALF);
}

static rf_status run(rf_device *device, const scene *in) {
    const rf_device_ops *ops = device->ops;
    RF_TRY(ops->embed(device, in->embedded, in->weight, in->ids));
    RF_TRY(ops->rms_norm(device, in->normed, in->wide, in->gain.data, EPS));
    RF_TRY(ops->linear(device, in->projected, in->x, in->weight, NULL, false));
    RF_TRY(ops->rope_angles(device, in->angles, in->positions, in->frequencies, 1));
    RF_TRY(ops->rope(device, in->rotated, in->angles, NULL, EPS));
    RF_TRY(ops->swiglu(device, in->gated, in->up));
    return ops->log_probs(device, in->scores.data, in->wide, in->ids);
}

typedef double formula(const scene *in, int row, int col);

static double embedding(const scene *in, int row, int col) { return rf_element(in->weight, in->ids[row], col); }

static double norm(const scene *in, int row, int col) {
    double squares = 0;
    for (int c = 0; c < WIDTH; c++) squares += pow(rf_element(in->wide, row, c), 2);
    return rf_element(in->wide, row, col) / sqrt(squares / WIDTH + EPS) * rf_element(in->gain, 0, col);
}

static double projection(const scene *in, int row, int col) {
    double sum = 0;
    for (int c = 0; c < WIDTH; c++) sum += rf_element(in->x, row, c) * rf_element(in->weight, col, c);
    return sum;
}

static double rotation(const scene *in, int row, int col) {
    const double angle = in->positions[row] * in->frequencies[col % HALF];
    const double partner = col < HALF ? -rf_element(in->x, row, col + HALF) : rf_element(in->x, row, col - HALF);
    return rf_element(in->x, row, col) * cos(angle) + partner * sin(angle);
}

static double swiglu(const scene *in, int row, int col) {
    const double gate = rf_element(in->x, row, col);
    return gate / (1 + exp(-gate)) * rf_element(in->up, row, col);
}

static double log_probability(const scene *in, int row, int col) {
    (void)col;
    double sum = 0;
    for (int c = 0; c < WIDTH; c++) sum += exp(rf_element(in->wide, row, c));
    return rf_element(in->wide, row, in->ids[row]) - log(sum);
}

/* The yardstick is the most that rounding to the output's type can change the largest value. */
static void compare(const scene *in, rf_tensor out, formula *expected_at, rf_kernel_result *result) {
    double largest = 0;
    for (int row = 0; row < out.rows; row++) {
        for (int col = 0; col < out.cols; col++) {
            const double expected = expected_at(in, row, col);
            rf_compare(result, rf_element(out, row, col), expected);
            largest = fmax(largest, fabs(expected));
        }
    }
    const int bits = out.dtype == RF_F32 ? 24 : out.dtype == RF_F16 ? 11 : 8;
    result->bound = rf_error_bound(out.dtype, ldexp(largest, -bits));
}

static rf_status check_on(const rf_mirror *mirror, int rows, rf_kernel_results *results) {
    const scene in = lay_out(&(rf_arena){mirror->host, 0}, mirror->device->dtype, rows);
    const scene on_device = lay_out(&(rf_arena){mirror->buffer.data, 0}, mirror->device->dtype, rows);
    fill(&in);
    RF_TRY(rf_mirror_upload(mirror));
    RF_TRY(run(mirror->device, &on_device));
    RF_TRY(rf_mirror_download(mirror));
    compare(&in, in.embedded, embedding, rf_add_result(results, "the embedding"));
    compare(&in, in.normed, norm, rf_add_result(results, "RMSNorm"));
    compare(&in, in.projected, projection, rf_add_result(results, "the projection"));
    compare(&in, in.rotated, rotation, rf_add_result(results, "RoPE"));
    compare(&in, in.gated, swiglu, rf_add_result(results, "SwiGLU"));
    compare(&in, in.scores, log_probability, rf_add_result(results, "log softmax"));
    return RF_OK;
}

rf_status rf_check_operations(rf_device *device, int rows, rf_kernel_results *results) {
    rf_arena count = {0};
    lay_out(&count, device->dtype, rows);
    rf_mirror mirror;
    rf_status status = rf_mirror_open(device, count.used, &mirror);
    if (status == RF_OK) status = check_on(&mirror, rows, results);
    rf_mirror_close(&mirror);
    return status;
}
