/* On a whole ring the slowest link sets the pace of all, and a bad one spoils the data of all. So each link is tested
 * as a ring of two, on which only the sender has rows: first the even links at once, then the odd ones. */
#include "dist/links.h"

#include "base/clock.h"
#include "base/random.h"
#include "base/sizes.h"
#include "dist/network.h"
#include "dist/ring.h"

/* One block to a panel, and enough of them that a slot is used twice. */
enum { BLOCKS = RF_PANELS_IN_FLIGHT + 1, ROWS = BLOCKS * RF_BLOCK_ROWS };
enum { SENDER, RECEIVER, BYSTANDER };

typedef struct {
    rf_transport *transport;
    rf_link_test test;
    int role;
    int ends[2];
    uint64_t *words;        /* on the host */
    rf_buffer rows, panels; /* the sender's data, or what the receiver has got */
    rf_pack pack;
    rf_route route;
    rf_ring ring;
} trial;

static uint64_t word_at(const trial *t, size_t index) { return rf_random_bits((uint64_t)t->ends[SENDER], index); }

static rf_status open_trial(trial *t) {
    if (t->role == BYSTANDER) return RF_OK;
    rf_device *device = t->transport->device;
    const size_t words = t->test.bytes / sizeof *t->words, row_bytes = t->test.bytes / ROWS;
    RF_TRY(rf_device_alloc(device, RF_DEVICE_MEMORY, t->test.bytes, &t->rows));
    RF_TRY(RF_NEW(t->words, words));
    for (size_t i = 0; i < words && t->role == SENDER; i++) t->words[i] = word_at(t, i);
    RF_TRY(device->ops->upload(device, t->rows.data, t->words, t->test.bytes));
    RF_TRY(rf_device_alloc(device, RF_DEVICE_MEMORY, rf_ring_bytes(BLOCKS, 2, row_bytes), &t->panels));
    RF_TRY(device->ops->fill(device, t->panels.data, 0, t->panels.bytes / sizeof(float)));
    static const rf_sequence all = {.tokens = ROWS};
    RF_TRY(rf_pack_make(&all, 1, (rf_sharing){0}, &t->pack));
    const rf_layout layout = {.pack = &t->pack, .ring_size = 2, .owner = (int[BLOCKS]){SENDER}};
    RF_TRY(rf_route_make(&layout, t->role, &t->route));
    return rf_ring_open(t->transport, t->ends, &t->route, row_bytes, t->panels.data, &t->ring);
}

static void close_trial(trial *t) {
    rf_ring_close(&t->ring);
    rf_route_free(&t->route);
    rf_pack_free(&t->pack);
    rf_device_free(t->transport->device, &t->panels);
    rf_device_free(t->transport->device, &t->rows);
    free(t->words);
}

static rf_status send_rows(trial *t, bool keep) {
    rf_device *device = t->transport->device;
    const size_t row_bytes = t->test.bytes / ROWS;
    RF_TRY(rf_ring_begin(&t->ring, t->rows.data));
    for (int turn = 0; turn < t->route.panel_count; turn++) {
        const rf_panel *panel = NULL;
        void *rows = NULL;
        RF_TRY(rf_ring_next(&t->ring, &panel, &rows));
        char *kept = (char *)t->rows.data + (size_t)t->route.visits[panel->first].position * row_bytes;
        if (keep) RF_TRY(device->ops->copy(device, RF_COMPUTE, kept, rows, RF_BLOCK_ROWS * row_bytes));
    }
    return rf_ring_drain(&t->ring);
}

static rf_status count_wrong_bytes(trial *t, uint64_t *wrong) {
    rf_device *device = t->transport->device;
    RF_TRY(device->ops->download(device, t->words, t->rows.data, t->test.bytes));
    for (size_t i = 0; i < t->test.bytes / sizeof *t->words; i++)
        for (uint64_t errors = t->words[i] ^ word_at(t, i); errors; errors >>= 8) *wrong += (errors & 0xff) != 0;
    return RF_OK;
}

/* The first pass opens the connection, and is the one that is compared. The receiver describes the link. */
static rf_status run_trial(trial *t, rf_link *link) {
    rf_link found = {.from = t->ends[SENDER], .to = t->ends[RECEIVER], .bytes = t->test.bytes};
    const uint64_t tcp_before = t->test.timed_passes > 0 ? rf_tcp_bytes_received() : 0;
    for (int pass = 0; pass <= t->test.timed_passes; pass++) {
        if (pass > 0) RF_TRY(rf_barrier(t->transport->world));
        const double start = rf_now();
        if (t->role != BYSTANDER) RF_TRY(send_rows(t, pass == 0 && t->role == RECEIVER));
        const double seconds = rf_now() - start;
        if (pass == 1 || seconds < found.seconds) found.seconds = seconds;
    }
    if (t->role != RECEIVER) return RF_OK;
    found.tcp = t->test.timed_passes > 0 && rf_tcp_bytes_received() >= tcp_before + t->test.bytes;
    *link = found;
    return count_wrong_bytes(t, &link->wrong_bytes);
}

/* Link s leads from ring rank s. The last link of an odd ring touches both an even and an odd one, and gets a third
 * round.
 */
static int round_of(int link, int ring_size) { return link == ring_size - 1 && ring_size % 2 == 1 ? 2 : link % 2; }

static rf_status test_round(rf_transport *transport, const int *order, rf_link_test test, int round, rf_link *link) {
    rf_world *world = transport->world;
    trial t = {.transport = transport, .test = test, .role = BYSTANDER};
    for (int ring_rank = 0; ring_rank < world->size; ring_rank++) {
        const int from = order[ring_rank], to = order[(ring_rank + 1) % world->size];
        if (round_of(ring_rank, world->size) != round || (from != world->rank && to != world->rank)) continue;
        t.role = from == world->rank ? SENDER : RECEIVER;
        t.ends[SENDER] = from;
        t.ends[RECEIVER] = to;
    }
    rf_status status = rf_agree(world, open_trial(&t));
    if (status == RF_OK && (status = run_trial(&t, link)) != RF_OK) world->broken = true;
    /* Freeing would wait for a transfer that is stuck, and the job is about to end. */
    if (!world->broken) close_trial(&t);
    return status;
}

rf_status rf_panel_link_test(rf_transport *transport, rf_link_test *test) {
    /* A GPU sends 4 MiB at a time for Llama-3.1-8B at 128K tokens. Links between CPUs can be far slower. */
    enum { GPU_MESSAGE = 4 << 20, CPU_MESSAGE = 256 << 10 };
    rf_device *device = transport->device;
    double free_bytes = 0;
    RF_TRY(rf_agree(transport->world, device->ops->memory_left(device, &free_bytes)));

    /* A device that is too full for such a test has no room for such panels either. */
    *test = (rf_link_test){.bytes = (size_t)BLOCKS * (device->on_host ? CPU_MESSAGE : GPU_MESSAGE)};
    for (int too_full = 1; too_full > 0 && test->bytes > (size_t)BLOCKS * CPU_MESSAGE;) {
        too_full = free_bytes < 2.0 * (double)test->bytes;
        RF_TRY(rf_all_sum(transport->world, &too_full, 1, MPI_INT));
        if (too_full > 0) test->bytes /= 2;
    }
    return RF_OK;
}

rf_status rf_test_links(rf_transport *transport, const int *order, rf_link_test test, rf_link *links) {
    rf_world *world = transport->world;
    rf_link mine = {0};
    for (int round = 0; round < 2 + world->size % 2; round++) RF_TRY(test_round(transport, order, test, round, &mine));

    rf_link *by_receiver = NULL;
    rf_status status = rf_agree(world, RF_NEW(by_receiver, world->size));
    if (status == RF_OK) status = rf_all_gather(world, &mine, by_receiver, sizeof mine);
    for (int ring_rank = 0; ring_rank < world->size && status == RF_OK; ring_rank++)
        links[ring_rank] = by_receiver[order[(ring_rank + 1) % world->size]];
    free(by_receiver);
    return status;
}
