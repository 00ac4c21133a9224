/* Panels over MPI, which need not know of CUDA. The steps run on host memory, moved on by the progress thread while
 * the rank computes. A GPU's panels are staged through pinned buffers, one for each slot. */
#include <pthread.h>

#include "base/sizes.h"
#include "dist/transport.h"
#include "dist/watch.h"
#include "dist/world.h"

typedef struct {
    rf_transport base;
    MPI_Comm comm;
    rf_buffer staging[RF_PANELS_IN_FLIGHT];
    rf_event *staged;
    int64_t finished; /* gathers */

    pthread_mutex_t lock; /* of the rest */
    const rf_gather *gathers[RF_PANELS_IN_FLIGHT];
    int64_t started, gathered, steps;
    bool posted;
    MPI_Request requests[2];
} mpi_transport;

static char *host_panel(const mpi_transport *self, const rf_gather *gather) {
    return self->base.device->on_host ? gather->panel : self->staging[gather->slot].data;
}

static void post_step(mpi_transport *self, const rf_gather *gather, int step) {
    const rf_neighbours *neighbours = &self->base.neighbours;
    const rf_share out = rf_share_from(neighbours, gather, step);
    const rf_share in = rf_share_from(neighbours, gather, step + 1);
    char *panel = host_panel(self, gather);
    MPI_Irecv(panel + in.offset, (int)(in.bytes / 4), MPI_UINT32_T, in.bytes ? neighbours->previous : MPI_PROC_NULL, 0,
              self->comm, &self->requests[0]);
    MPI_Isend(panel + out.offset, (int)(out.bytes / 4), MPI_UINT32_T, out.bytes ? neighbours->next : MPI_PROC_NULL, 0,
              self->comm, &self->requests[1]);
}

/* Takes every step that needs no waiting. Returns the number of gathers that have ended. */
static int64_t advance(mpi_transport *self, bool *unfinished) {
    const rf_neighbours *neighbours = &self->base.neighbours;
    pthread_mutex_lock(&self->lock);
    while (self->gathered < self->started) {
        const rf_gather *gather = self->gathers[self->gathered % RF_PANELS_IN_FLIGHT];
        if (!self->posted) post_step(self, gather, (int)(self->steps % (neighbours->ring_size - 1)));
        int done = 0;
        MPI_Testall(2, self->requests, &done, MPI_STATUSES_IGNORE);
        self->posted = !done;
        if (!done) break;
        rf_watch_steps(self->base.world->watch, neighbours->previous, ++self->steps);
        self->gathered = self->steps / (neighbours->ring_size - 1);
    }
    const int64_t gathered = self->gathered;
    *unfinished = gathered < self->started;
    pthread_mutex_unlock(&self->lock);
    return gathered;
}

static bool poller(void *context) {
    bool unfinished = false;
    advance(context, &unfinished);
    return unfinished;
}

static rf_status poll_gathered(void *context, rf_wait_state *state) {
    mpi_transport *self = context;
    bool unfinished = false;
    *state = advance(self, &unfinished) > self->finished ? RF_WAIT_OVER : RF_WAIT_ON_RING;
    return RF_OK;
}

static rf_status poll_staged(void *context, rf_wait_state *state) {
    mpi_transport *self = context;
    bool reached = false;
    RF_TRY(self->base.device->ops->reached(self->base.device, self->staged, &reached));
    *state = reached ? RF_WAIT_OVER : RF_WAIT_COMPUTING;
    return RF_OK;
}

static rf_status join(rf_transport *transport, size_t panel_bytes) {
    mpi_transport *self = (mpi_transport *)transport;
    pthread_mutex_lock(&self->lock);
    self->started = self->gathered = self->finished = self->steps = 0;
    pthread_mutex_unlock(&self->lock);
    for (int slot = 0; slot < RF_PANELS_IN_FLIGHT && !transport->device->on_host; slot++) {
        if (self->staging[slot].bytes >= panel_bytes) continue;
        rf_device_free(transport->device, &self->staging[slot]);
        RF_TRY(rf_device_alloc(transport->device, RF_PINNED_MEMORY, panel_bytes, &self->staging[slot]));
    }
    return RF_OK;
}

static rf_status start(rf_transport *transport, const rf_gather *gather) {
    mpi_transport *self = (mpi_transport *)transport;
    rf_device *device = transport->device;
    /* The copy is queued behind the upload of this slot's last panel, so the wait also frees the staging buffer. */
    const rf_share own = rf_share_from(&transport->neighbours, gather, 0);
    RF_TRY(device->ops->copy(device, RF_TRANSFER, host_panel(self, gather) + own.offset, gather->own, own.bytes));
    RF_TRY(device->ops->record(device, RF_TRANSFER, self->staged));
    RF_TRY(rf_wait(transport->world, poll_staged, self));

    pthread_mutex_lock(&self->lock);
    self->gathers[self->started++ % RF_PANELS_IN_FLIGHT] = gather;
    pthread_mutex_unlock(&self->lock);
    if (poller(self)) rf_watch_poll(transport->world->watch, poller, self);
    return RF_OK;
}

static rf_status finish(rf_transport *transport, const rf_gather *gather) {
    mpi_transport *self = (mpi_transport *)transport;
    rf_device *device = transport->device;
    RF_TRY(rf_wait(transport->world, poll_gathered, self));
    self->finished++;
    if (!device->on_host) {
        const size_t bytes = (size_t)gather->starts[transport->neighbours.ring_size] * gather->row_bytes;
        RF_TRY(device->ops->await(device, RF_TRANSFER, gather->vacated));
        RF_TRY(device->ops->copy(device, RF_TRANSFER, gather->panel, host_panel(self, gather), bytes));
    }
    return device->ops->record(device, RF_TRANSFER, gather->ready);
}

static rf_status check(rf_transport *transport) {
    (void)transport; /* an error in MPI ends the job by itself */
    return RF_OK;
}

static void close_transport(rf_transport *transport) {
    mpi_transport *self = (mpi_transport *)transport;
    rf_device *device = transport->device;
    if (transport->world->watch) rf_watch_poll(transport->world->watch, NULL, NULL);
    if (transport->world->broken) return; /* MPI may still write to the buffers */
    for (int slot = 0; slot < RF_PANELS_IN_FLIGHT; slot++) rf_device_free(device, &self->staging[slot]);
    if (self->staged) device->ops->event_destroy(device, self->staged);
    MPI_Comm_free(&self->comm);
    pthread_mutex_destroy(&self->lock);
    free(self);
}

rf_status rf_mpi_transport_open(rf_world *world, rf_device *device, rf_transport **transport) {
    static const rf_transport_ops ops = {"mpi", join, start, finish, check, close_transport};
    MPI_Comm comm = MPI_COMM_NULL;
    RF_TRY(rf_duplicate_comm(world, world->comm, &comm));
    mpi_transport *self = NULL;
    RF_TRY(RF_NEW(self, 1));
    self->base = (rf_transport){.ops = &ops, .world = world, .device = device};
    self->comm = comm;
    pthread_mutex_init(&self->lock, NULL);
    *transport = &self->base;
    return device->ops->event_create(device, &self->staged);
}
