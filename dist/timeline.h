/* What a device's queue is doing, and where its time went. The host runs ahead of a GPU, so it queues marks, and
 * learns from their events how far the device has got. */
#ifndef RF_DIST_TIMELINE_H
#define RF_DIST_TIMELINE_H

#include "kernels/device.h"

typedef enum {
    RF_IDLE,
    RF_PROJECTING,
    RF_SELECTING,
    RF_ATTENDING,
    RF_IN_MLP,
    RF_IN_HEAD,
    RF_WAITING,
    RF_ACTIVITIES
} rf_activity;

extern const char *const rf_activity_names[RF_ACTIVITIES];

typedef struct {
    rf_activity activity;
    double start, end; /* seconds since the first mark, by the device's clock */
} rf_stretch;

typedef struct {
    rf_event *event;
    rf_activity activity;
} rf_mark;

typedef struct {
    rf_device *device;
    rf_queue queue;

    int64_t queued, reached;       /* marks so far */
    rf_activity latest, current;   /* of the last mark queued, and the last reached */
    double seconds[RF_ACTIVITIES]; /* between the marks reached */

    double clock;      /* from the first mark to the last reached */
    rf_stretch *spans; /* between the marks reached, except where idle */
    int64_t span_count, span_capacity;

    rf_mark *marks; /* a circle: mark n is at n % capacity */
    int64_t capacity;
} rf_timeline;

static inline rf_timeline rf_timeline_on(rf_device *device, rf_queue queue) {
    return (rf_timeline){.device = device, .queue = queue};
}
void rf_timeline_free(rf_timeline *timeline);

/* The work queued from here on is this activity, which is also a range for a profiler. */
rf_status rf_timeline_mark(rf_timeline *timeline, rf_activity activity);

/* Takes account of a span that has ended. */
rf_status rf_timeline_add(rf_timeline *timeline, rf_stretch span);

/* Takes account of the marks that the device has reached. Never blocks. */
rf_status rf_timeline_poll(rf_timeline *timeline);

/* Named stretches of a thread's time, for Nsight Systems. They nest, and do nothing in a build without CUDA. */
void rf_range_push(const char *name);
void rf_range_pop(void);

#endif
