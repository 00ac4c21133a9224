#include "base/random.h"
#include "base/sizes.h"
#include "tests/dist/machine.h"
#include "tests/unit.h"

enum { MOST_RANKS = 8 };

/* Cores 0-7 and GPUs 0-3 on one socket, 8-15 and 4-7 on the other. */
static const machine PLAIN = {.sockets = 2, .cores = 8, .gpus = 4};
static const machine WITH_SMT = {.sockets = 2, .cores = 8, .smt = true};
static const machine PAIRS = {.sockets = 2, .cores = 8, .gpus = 4, .nvlink = BRIDGED};
static const char ALL[] = "01234567";

static rf_grant grants[MOST_RANKS];
static rf_place places[MOST_RANKS];

static void place(machine m, int ranks) {
    hwloc_topology_t topology = load_machine(m);
    assert_ok(rf_place_ranks(topology, grants, ranks, places));
    hwloc_topology_destroy(topology);
}

static void grant_all(machine m, const char *binding, const char *visible) {
    for (int rank = 0; rank < MOST_RANKS; rank++) grants[rank] = grant_on(m, binding, visible);
}

static int gpu_of(int rank) { return grants[rank].gpus[places[rank].gpu].uuid[15]; }

static bool is(cpu_set_t set, const char *list) {
    const cpu_set_t expected = cpus(list);
    return CPU_EQUAL(&set, &expected);
}

/* The GPUs in the order of the ring, each with the link that follows it: = for NVLink and - for any other. */
static const char *ring_of(int ranks) {
    static char ring[2 * MOST_RANKS + 1];
    memset(ring, 0, sizeof ring);
    for (int rank = 0; rank < ranks; rank++) {
        char *ring_rank = ring + (size_t)2 * places[rank].ring_rank;
        ring_rank[0] = ALL[gpu_of(rank)];
        ring_rank[1] = places[rank].nvlink ? '=' : '-';
    }
    return ring;
}

static void unbound_ranks_divide_whole_cores(void **state) {
    (void)state;
    grant_all(WITH_SMT, "0-31", "");
    place(WITH_SMT, 1);
    assert_true(is(places[0].cores, "0-31") && is(places[0].nodes, "0-1"));
    assert_int_equal(places[0].threads, 16);
    assert_int_equal(places[0].gpu, -1);

    place(WITH_SMT, 2);
    assert_true(is(places[0].cores, "0-7,16-23") && is(places[0].nodes, "0"));
    assert_true(is(places[1].cores, "8-15,24-31") && is(places[1].nodes, "1"));
    assert_int_equal(places[1].threads, 8);

    place(WITH_SMT, 3);
    assert_true(is(places[0].cores, "0-5,16-21") && is(places[2].cores, "11-15,27-31"));
    assert_int_equal(places[0].threads + places[1].threads + places[2].threads, 16);
}

static void ranks_bound_to_sockets_in_turn_sit_by_socket(void **state) {
    (void)state;
    for (int rank = 0; rank < 4; rank++) grants[rank] = grant_on(PLAIN, rank % 2 ? "8-15" : "0-7", "");
    place(PLAIN, 4);
    const char *const cores[] = {"0-3", "8-11", "4-7", "12-15"};
    const int ring_size[] = {0, 2, 1, 3};
    for (int rank = 0; rank < 4; rank++) {
        assert_true(is(places[rank].cores, cores[rank]));
        assert_int_equal(places[rank].ring_rank, ring_size[rank]);
    }
}

static void cores_are_shared_where_they_cannot_be_divided(void **state) {
    (void)state;
    grant_all(PLAIN, "0-1", "");
    place(PLAIN, 3);
    assert_true(is(places[2].cores, "0-1"));
    assert_float_equal(places[2].share, 2.0 / 3, 1e-6);
    assert_int_equal(places[2].threads, 1);

    grant_all(PLAIN, "0-3", "");
    grants[1].threads = 3;
    place(PLAIN, 2);
    assert_true(is(places[0].cores, "0-3") && is(places[1].cores, "0-3"));
    assert_int_equal(places[0].threads, 2);
    assert_int_equal(places[1].threads, 3);
}

static void a_fixed_binding_stays(void **state) {
    (void)state;
    grant_all(PLAIN, "0-15", ALL);
    grants[0].fixed = grants[1].fixed = true;
    place(PLAIN, 2);
    assert_true(is(places[0].cores, "0-15") && is(places[1].cores, "0-15"));
    assert_int_equal(places[0].threads, 8);
}

static void ranks_of_one_cgroup_divide_its_quota(void **state) {
    (void)state;
    grant_all(PLAIN, "0-15", "");
    grants[0].quota = grants[1].quota = (rf_limit){5, 1};
    grants[2].quota = (rf_limit){0.5, 2};
    place(PLAIN, 4);
    const int threads[] = {2, 2, 1, 4};
    for (int rank = 0; rank < 4; rank++) assert_int_equal(places[rank].threads, threads[rank]);
    assert_float_equal(places[2].share, 0.5, 1e-6);
}

static void idle_cores_are_counted_for_ranks_that_could_use_them(void **state) {
    (void)state;
    const char *const bindings[] = {"0", "1", "2"};
    for (int rank = 0; rank < 3; rank++) {
        grants[rank] = grant_on(WITH_SMT, bindings[rank], "");
        grants[rank].offered = cpus("0-7,16-23");
    }
    grants[1].threads = 1;
    grants[2].quota = (rf_limit){1, 1};
    place(WITH_SMT, 3);
    assert_int_equal(places[0].idle_cores, 5);
    assert_int_equal(places[1].idle_cores, 0);
    assert_int_equal(places[2].idle_cores, 0);

    grants[0] = grant_on(PLAIN, "0", ALL);
    grants[1] = grant_on(PLAIN, "1-2", ALL);
    grants[0].offered = grants[1].offered = cpus("0-15");
    place(PLAIN, 2);
    assert_int_equal(places[0].idle_cores, 13);
    assert_int_equal(places[1].idle_cores, 0);
}

static void each_rank_gets_a_gpu_and_cores_beside_it(void **state) {
    (void)state;
    grant_all(PLAIN, "0-15", "76543210");
    place(PLAIN, 8);
    assert_string_equal(ring_of(8), "7-6-5-4-3-2-1-0-");
    assert_true(is(places[0].cores, "8-9") && is(places[0].nodes, "1"));
    assert_true(is(places[7].cores, "6-7") && is(places[7].nodes, "0"));
    assert_string_equal(places[0].pci, "0000:03:01.0");
    for (int rank = 0; rank < 8; rank++)
        assert_false(places[rank].far || places[rank].shares_gpu || places[rank].blind || places[rank].idle_gpus);
}

static void a_bound_rank_takes_a_gpu_of_its_socket(void **state) {
    (void)state;
    for (int rank = 0; rank < 8; rank++) grants[rank] = grant_on(PLAIN, rank % 2 ? "8-15" : "0-7", ALL);
    place(PLAIN, 8);
    for (int rank = 0; rank < 8; rank++) assert_int_equal(gpu_of(rank) / 4, rank % 2);
    assert_string_equal(ring_of(8), "0-1-2-3-4-5-6-7-");
}

static void a_far_rank_keeps_its_cores_and_chooses_last(void **state) {
    (void)state;
    const machine m = {.sockets = 3, .cores = 4, .gpus = 2};
    grants[0] = grant_on(m, "8-11", "02");
    grants[1] = grant_on(m, "0-3", "02");
    place(m, 2);
    assert_true(gpu_of(0) == 2 && places[0].far && is(places[0].cores, "8-11"));
    assert_true(gpu_of(1) == 0 && !places[1].far);
}

static void ranks_do_not_crowd_onto_one_near_core(void **state) {
    (void)state;
    grant_all(PLAIN, "0,8-15", "0123");
    place(PLAIN, 4);
    for (int rank = 0; rank < 4; rank++) assert_true(places[rank].share >= RF_CORES_FOR_A_GPU);
    assert_true(!places[0].far && places[3].far);
}

static void nvlink_neighbours_sit_together(void **state) {
    (void)state;
    grant_all(PAIRS, "0-15", ALL);
    place(PAIRS, 8);
    assert_string_equal(ring_of(8), "0=2-3=1-4=6-7=5-");
    place(PAIRS, 2);
    assert_string_equal(ring_of(2), "0=2=");
    assert_int_equal(places[0].idle_gpus, 6);
}

/* As under Slurm's --gpus-per-task, where only hwloc can know of links. */
static void ranks_that_see_one_gpu_each(void **state) {
    (void)state;
    const char *const visible[] = {"0", "1", "2", "3"}, *const rings[] = {"0-1-2-3-", "0=2-3=1-", "0=1=2=3="};
    for (nvlink_kind kind = NO_NVLINK; kind <= SWITCHED; kind++) {
        const machine m = {.sockets = 1, .cores = 8, .gpus = 4, .nvlink = kind, .hwloc_knows_nvlink = true};
        for (int rank = 0; rank < 4; rank++) grants[rank] = grant_on(m, "0-7", visible[rank]);
        place(m, 4);
        assert_string_equal(ring_of(4), rings[kind]);
        for (int rank = 0; rank < 4; rank++) assert_true(places[rank].blind && !places[rank].shares_gpu);
    }
}

static void more_ranks_than_gpus_share_evenly(void **state) {
    (void)state;
    grant_all(PLAIN, "0-15", "04");
    place(PLAIN, 4);
    assert_string_equal(ring_of(4), "0-0-4-4-");
    for (int rank = 0; rank < 4; rank++) assert_int_equal(places[rank].shares_gpu, places[rank].ring_rank % 2);
}

static void gpus_that_hwloc_lacks_are_near_every_core(void **state) {
    (void)state;
    grant_all(WITH_SMT, "0-15", "01");
    place(WITH_SMT, 2);
    assert_true(gpu_of(0) == 0 && is(places[0].cores, "0-7") && !places[0].far);
    assert_true(gpu_of(1) == 1 && is(places[1].cores, "8-15") && !places[1].far);
}

/* Each rank sees one GPU that could be its own and others at random, from a random run of cores. */
static void any_grants_give_own_gpus_within_the_binding(void **state) {
    (void)state;
    hwloc_topology_t topology = load_machine(PAIRS);
    for (uint64_t seed = 0; seed < 500; seed++) {
        const int ranks = 1 + (int)(seed % MOST_RANKS);
        for (int rank = 0; rank < ranks; rank++) {
            const uint64_t bits = rf_random_bits(seed, (uint64_t)rank);
            const int own = (3 * rank + (int)(seed / MOST_RANKS)) % 8, one = (int)(bits & 15),
                      other = (int)(bits >> 4 & 15);
            char binding[16], visible[sizeof ALL] = "";
            snprintf(binding, sizeof binding, "%d-%d", (int)rf_min(one, other), (int)rf_max(one, other));
            for (int gpu = 0; gpu < 8; gpu++)
                if (gpu == own || (bits >> (8 + 2 * gpu) & 3) == 0) visible[strlen(visible)] = ALL[gpu];
            grants[rank] = grant_on(PAIRS, binding, visible);
        }
        assert_ok(rf_place_ranks(topology, grants, ranks, places));
        unsigned gpus = 0, ring_size = 0;
        for (int rank = 0; rank < ranks; rank++) {
            cpu_set_t both;
            CPU_OR(&both, &places[rank].cores, &grants[rank].binding);
            assert_true(CPU_EQUAL(&both, &grants[rank].binding) && CPU_COUNT(&places[rank].cores) > 0);
            gpus |= 1U << gpu_of(rank);
            ring_size |= 1U << places[rank].ring_rank;
        }
        assert_int_equal(__builtin_popcount(gpus), ranks);
        assert_int_equal(ring_size, (1U << ranks) - 1);
    }
    hwloc_topology_destroy(topology);
}

static void the_ring_enters_each_host_once(void **state) {
    (void)state;
    const rf_member members[] = {{"a", 0}, {"b", 1}, {"c", 2}, {"a", 0}, {"b", 1}, {"a", 0}};
    const rf_place ring_size[] = {{.ring_rank = 0}, {.ring_rank = 0}, {.ring_rank = 0},
                                  {.ring_rank = 2}, {.ring_rank = 1}, {.ring_rank = 1}};
    const int expected[] = {0, 5, 3, 1, 4, 2};
    int order[RF_COUNT(expected)];
    rf_order_ring(members, ring_size, RF_COUNT(order), order);
    assert_memory_equal(order, expected, sizeof order);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(unbound_ranks_divide_whole_cores),
        cmocka_unit_test(ranks_bound_to_sockets_in_turn_sit_by_socket),
        cmocka_unit_test(cores_are_shared_where_they_cannot_be_divided),
        cmocka_unit_test(a_fixed_binding_stays),
        cmocka_unit_test(ranks_of_one_cgroup_divide_its_quota),
        cmocka_unit_test(idle_cores_are_counted_for_ranks_that_could_use_them),
        cmocka_unit_test(each_rank_gets_a_gpu_and_cores_beside_it),
        cmocka_unit_test(a_bound_rank_takes_a_gpu_of_its_socket),
        cmocka_unit_test(a_far_rank_keeps_its_cores_and_chooses_last),
        cmocka_unit_test(ranks_do_not_crowd_onto_one_near_core),
        cmocka_unit_test(nvlink_neighbours_sit_together),
        cmocka_unit_test(ranks_that_see_one_gpu_each),
        cmocka_unit_test(more_ranks_than_gpus_share_evenly),
        cmocka_unit_test(gpus_that_hwloc_lacks_are_near_every_core),
        cmocka_unit_test(any_grants_give_own_gpus_within_the_binding),
        cmocka_unit_test(the_ring_enters_each_host_once),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
