/* A model's weights, as a device reads them. */
#ifndef RF_MODEL_CHECKPOINT_WEIGHTS_H
#define RF_MODEL_CHECKPOINT_WEIGHTS_H

#include "kernels/device.h"
#include "model/checkpoint/checkpoint.h"

typedef struct {
    rf_tensor weight;  /* [outputs, inputs] */
    const float *bias; /* or NULL */
} rf_projection;

typedef struct {
    const float *attention_norm, *mlp_norm;
    const float *q_norm, *k_norm; /* [head dim], or NULL */
    rf_projection q, k, v, o, gate, up, down;
} rf_layer_weights;

typedef struct {
    rf_tensor embedding, head; /* the same memory where they are tied */
    const float *final_norm;
    rf_layer_weights *layers;
    rf_buffer buffer;
} rf_weights;

/* Vectors become fp32. Matrices stay mapped in their stored type on the CPU, so that ranks on one host share them, and
 * the checkpoint must then outlive the weights; a GPU gets them in its own type. Free them after a failure too. */
rf_status rf_weights_load(const rf_checkpoint *checkpoint, rf_device *device, rf_weights *weights);
void rf_weights_free(rf_device *device, rf_weights *weights);

/* The bytes that rf_weights_load allocates on a GPU of this type. */
size_t rf_weights_gpu_bytes(const rf_config *config, rf_dtype dtype);

#endif
