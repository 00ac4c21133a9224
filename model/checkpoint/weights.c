#include "model/checkpoint/weights.h"

#include "base/sizes.h"
#include "model/checkpoint/parts.h"

/* What goes to a GPU at a time, and the elements that one thread converts at a time. */
enum { STAGING_BYTES = 1 << 24, SLICE = 1 << 15 };

/* One load in progress. */
typedef struct {
    const rf_checkpoint *checkpoint;
    rf_device *device;
    rf_tensor *parts;
    rf_buffer staging; /* on the way to a GPU */
} loader;

/* Gives each part its place and returns the bytes used. Matrices that are `mapped` stay where they are. Without a base
 * and `parts`, it only counts. */
static size_t lay_out(const rf_config *config, rf_dtype dtype, const rf_stored_tensor *mapped, void *base,
                      rf_tensor *parts) {
    rf_arena arena = {base, 0};
    for (int i = 0; i < rf_part_count(config); i++) {
        const rf_part part = rf_part_at(config, i);
        if (part.kind == RF_ABSENT) continue;
        rf_tensor place;
        if (part.kind != RF_MATRIX)
            place = rf_arena_matrix(&arena, RF_F32, part.rows, part.cols);
        else if (mapped)
            place = rf_matrix((void *)mapped[i].data, mapped[i].dtype, part.rows, part.cols);
        else
            place = rf_arena_matrix(&arena, dtype, part.rows, part.cols);
        if (parts) parts[i] = place;
    }
    return arena.used;
}

size_t rf_weights_gpu_bytes(const rf_config *config, rf_dtype dtype) {
    return lay_out(config, dtype, NULL, NULL, NULL);
}

static rf_status convert(const rf_checkpoint *checkpoint, int part, int64_t first, int64_t count, rf_dtype dtype,
                         char *to) {
    bool fits = true;
#pragma omp parallel for reduction(&& : fits) if (count > SLICE)
    for (int64_t done = 0; done < count; done += SLICE) {
        void *slice = to + (size_t)done * rf_dtype_bytes(dtype);
        const int64_t length = rf_min(SLICE, count - done);
        rf_checkpoint_read(checkpoint, part, first + done, length, dtype, slice);
        if (dtype == RF_F16) fits = fits && rf_all_finite(slice, RF_F16, (size_t)length);
    }
    if (fits) return RF_OK;
    return rf_refuse("the weight %s holds a value outside fp16's range of 65,504. Run with --dtype bf16.",
                     rf_part_name(part).text);
}

static rf_status fill(const loader *load, int part) {
    const rf_tensor place = load->parts[part];
    const int64_t count = place.rows * place.cols;
    if (load->device->on_host) return convert(load->checkpoint, part, 0, count, place.dtype, place.data);
    const int64_t width = (int64_t)rf_dtype_bytes(place.dtype), chunk = (int64_t)load->staging.bytes / width;
    for (int64_t first = 0; first < count; first += chunk) {
        const int64_t length = rf_min(chunk, count - first);
        RF_TRY(convert(load->checkpoint, part, first, length, place.dtype, load->staging.data));
        RF_TRY(load->device->ops->upload(load->device, (char *)place.data + first * width, load->staging.data,
                                         (size_t)(length * width)));
    }
    return RF_OK;
}

static rf_projection projection(const rf_tensor *matrix) { return (rf_projection){matrix[0], matrix[1].data}; }

static void name_parts(const rf_config *config, const rf_tensor *parts, rf_weights *weights) {
    weights->embedding = parts[RF_EMBEDDING];
    weights->head = parts[config->tied ? RF_EMBEDDING : RF_HEAD];
    weights->final_norm = parts[RF_FINAL_NORM].data;
    for (int i = 0; i < config->layers; i++) {
        const rf_tensor *layer = parts + rf_first_part(i);
        weights->layers[i] = (rf_layer_weights){
            .attention_norm = layer[RF_ATTENTION_NORM].data,
            .mlp_norm = layer[RF_MLP_NORM].data,
            .q_norm = layer[RF_Q_NORM].data,
            .k_norm = layer[RF_K_NORM].data,
            .q = projection(layer + RF_Q_PROJ),
            .k = projection(layer + RF_K_PROJ),
            .v = projection(layer + RF_V_PROJ),
            .o = projection(layer + RF_O_PROJ),
            .gate = projection(layer + RF_GATE_PROJ),
            .up = projection(layer + RF_UP_PROJ),
            .down = projection(layer + RF_DOWN_PROJ),
        };
    }
}

static rf_status load_parts(loader *load, rf_weights *weights) {
    const rf_config *config = &load->checkpoint->config;
    rf_device *device = load->device;
    const rf_stored_tensor *mapped = device->on_host ? load->checkpoint->stored : NULL;
    const rf_dtype dtype = device->on_host ? load->checkpoint->dtype : device->dtype;
    const size_t bytes = lay_out(config, dtype, mapped, NULL, NULL);
    RF_TRY(RF_NEW(load->parts, rf_part_count(config)));
    RF_TRY(RF_NEW(weights->layers, config->layers));
    RF_TRY(rf_device_alloc(device, RF_DEVICE_MEMORY, bytes, &weights->buffer));
    if (!device->on_host)
        RF_TRY(
            rf_device_alloc(device, RF_PINNED_MEMORY, (size_t)rf_min((int64_t)bytes, STAGING_BYTES), &load->staging));

    /* Place every part, and then fill those that do not stay mapped. */
    lay_out(config, dtype, mapped, weights->buffer.data, load->parts);
    name_parts(config, load->parts, weights);
    for (int i = 0; i < rf_part_count(config); i++) {
        const rf_part_kind kind = rf_part_at(config, i).kind;
        if (kind != RF_ABSENT && !(mapped && kind == RF_MATRIX)) RF_TRY(fill(load, i));
    }
    return RF_OK;
}

rf_status rf_weights_load(const rf_checkpoint *checkpoint, rf_device *device, rf_weights *weights) {
    *weights = (rf_weights){0};
    loader load = {.checkpoint = checkpoint, .device = device};
    const rf_status status = load_parts(&load, weights);
    rf_device_free(device, &load.staging);
    free(load.parts);
    RF_TRY(rf_checkpoint_unchanged(checkpoint));
    return status;
}

void rf_weights_free(rf_device *device, rf_weights *weights) {
    rf_device_free(device, &weights->buffer);
    free(weights->layers);
    *weights = (rf_weights){0};
}
