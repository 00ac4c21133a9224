/* Seeded packs with caches and shared starts: each token is one rank's query, and reaches each rank once. */
#include "base/random.h"
#include "base/sizes.h"
#include "scheduler/route.h"
#include "tests/unit.h"

enum { MOST_SEQUENCES = 6, MOST_RANKS = 9, MOST_TOKENS = 1500, MOST_CACHED = 600 };

/* How many blocks hold each position of each sequence. */
typedef struct {
    int of[MOST_SEQUENCES][MOST_CACHED + MOST_TOKENS];
} tally;

static int draw(int below) {
    static uint64_t draws;
    return (int)(rf_random_bits(5, draws++) % (uint64_t)below);
}

/* Each sequence copies the start of an earlier one. Lengths near a block's end come up often. */
static void make_sequences(rf_sequence *sequences, int count) {
    static int32_t ids[MOST_SEQUENCES][MOST_TOKENS];
    for (int s = 0; s < count; s++) {
        const int alike = s > 0 ? draw(MOST_TOKENS) : 0, parent = s > 0 ? draw(s) : 0;
        for (int i = 0; i < MOST_TOKENS; i++) ids[s][i] = i < alike ? ids[parent][i] : draw(4);
        const int tokens = draw(2) ? 1 + draw(MOST_TOKENS) : RF_BLOCK_ROWS * (1 + draw(10)) - 1 + draw(3);
        sequences[s] = (rf_sequence){.ids = ids[s], .tokens = tokens, .request = s};
    }
    qsort(sequences, (size_t)count, sizeof *sequences, rf_compare_sequences);
}

/* A block may stand for a sequence only where that has the block's own ids, and the same ones before them. */
static void count_blocks(const rf_pack *pack, const rf_block *blocks, int count, tally *seen) {
    for (const rf_block *block = blocks; block < blocks + count; block++) {
        const int end = block->position + block->rows;
        assert_true(block->rows >= 1 && block->position / RF_BLOCK_ROWS == (end - 1) / RF_BLOCK_ROWS);
        assert_true(block->sequence + block->children < pack->sequence_count);
        for (int s = block->sequence; rf_block_serves(*block, s); s++) {
            assert_true(end <= pack->cached + pack->sequences[s].tokens);
            assert_memory_equal(pack->sequences[s].ids, pack->sequences[block->sequence].ids,
                                (size_t)rf_max(end - pack->cached, 0) * sizeof(int32_t));
            for (int position = block->position; position < end; position++) seen->of[s][position]++;
        }
    }
}

static void assert_once_from(const rf_pack *pack, int first, const tally *seen) {
    for (int s = 0; s < pack->sequence_count; s++)
        for (int position = 0; position < pack->cached + pack->sequences[s].tokens; position++)
            assert_int_equal(seen->of[s][position], position >= first);
}

static void check_layout(const rf_layout *layout) {
    tally held = {0}, asked = {0};
    for (int rank = 0; rank < layout->ring_size; rank++) {
        rf_route route;
        tally visited = {0};
        assert_ok(rf_route_make(layout, rank, &route));
        count_blocks(layout->pack, route.own, route.own_blocks, &held);
        count_blocks(layout->pack, route.queries, route.query_blocks, &asked);
        for (const rf_panel *panel = route.panels; panel < route.panels + route.panel_count; panel++)
            count_blocks(layout->pack, route.visits + panel->first, panel->blocks, &visited);
        assert_once_from(layout->pack, 0, &visited);
        rf_route_free(&route);
    }
    assert_once_from(layout->pack, 0, &held);
    assert_once_from(layout->pack, layout->pack->cached, &asked);
}

static void layouts_cover_each_token_once(void **state) {
    (void)state;
    static const rf_work work = {.per_token = 436e6, .per_pair = 16384};
    for (int trial = 0; trial < 600; trial++) {
        const int count = 1 + draw(MOST_SEQUENCES), ring_size = 1 + draw(MOST_RANKS);
        rf_sequence sequences[MOST_SEQUENCES];
        rf_capability capabilities[MOST_RANKS];
        int capacity[MOST_RANKS];
        make_sequences(sequences, count);
        for (int rank = 0; rank < ring_size; rank++) {
            capabilities[rank] = (rf_capability){.attention = 1e12 * (1 + draw(600))};
            capabilities[rank].projection = 1e12 * (1 + draw(600));
            capacity[rank] = draw(20);
        }
        rf_pack pack;
        rf_layout layout;
        const rf_sharing sharing = {.cached = draw(2) ? draw(MOST_CACHED) : 0, .scored = trial % 2};
        assert_ok(rf_pack_make(sequences, count, sharing, &pack));
        assert_ok(
            rf_layout_make((rf_layout_kind)(trial % 3), &pack, ring_size, &work, capabilities, capacity, &layout));
        check_layout(&layout);
        rf_layout_free(&layout);
        rf_pack_free(&pack);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(layouts_cover_each_token_once)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
