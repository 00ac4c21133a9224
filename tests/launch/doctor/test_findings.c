/* What the doctor makes of a cluster: two hosts with two GPUs each, healthy until a test harms it. */
#include "launch/doctor/doctor.h"
#include "tests/unit.h"

enum { RANKS = 4 };

static const rf_member members[RANKS] = {{"n1", 0}, {"n1", 0}, {"n2", 2}, {"n2", 2}};
static const rf_host_network HEALTHY_HOST = {.rdma_ports = 1, .shared_bytes = 1e11, .locked_bytes = 1e11};
static rf_place places[RANKS];
static rf_rank_facts facts[RANKS];
static rf_link links[RANKS];
static rf_job_facts job;
static rf_findings findings;

static void set_speed(int ring_rank, double gigabytes) {
    links[ring_rank].seconds = (double)links[ring_rank].bytes / gigabytes / 1e9;
}

static void heal(void) {
    for (int rank = 0; rank < RANKS; rank++) {
        places[rank] = (rf_place){
            .gpu = rank % 2, .pci = "0000:17:00.0", .nvlink = true, .core_count = 8, .share = 8, .threads = 8};
        facts[rank] =
            (rf_rank_facts){.device = "H100", .kernels = {1, {{"RoPE", 0.01, 0.02}}}, .network = HEALTHY_HOST};
        links[rank] = (rf_link){.from = rank, .to = (rank + 1) % RANKS, .bytes = 1 << 20};
        set_speed(rank, rank % 2 ? 20 : 200);
    }
    job = (rf_job_facts){RANKS, "nccl", members, places, facts, RANKS, links, false};
}

/* There is just this finding. The cluster is healed afterwards. */
static void expect(const char *topic, bool fault, const char *words) {
    rf_diagnose(&job, &findings);
    assert_int_equal(findings.count, 1);
    assert_string_equal(findings.at[0].topic, topic);
    assert_int_equal(findings.at[0].fault, fault);
    if (!strstr(findings.at[0].text, words)) fail_msg("'%s' lacks '%s'", findings.at[0].text, words);
    heal();
}

static void a_healthy_cluster_has_no_finding(void **state) {
    (void)state;
    heal();
    rf_diagnose(&job, &findings);
    assert_int_equal(findings.count, 0);
    assert_string_equal(rf_link_kind(&job, &links[0]), "NVLink");
    assert_string_equal(rf_link_kind(&job, &links[1]), "network");
}

static void faults_are_named(void **state) {
    (void)state;
    heal();
    facts[2].kernels.at[0].error = 0.03;
    expect("wrong kernel", true, "rank 2 on n2: RoPE is off by 0.03");
    links[1].wrong_bytes = 3;
    expect("corrupted data", true,
           "rank 1 on n1 to rank 2 on n2 corrupted 3 of 1,048,576 bytes. Try NCCL_P2P_DISABLE=1");
}

static void poor_places_are_named(void **state) {
    (void)state;
    heal();
    places[1].shares_gpu = true;
    expect("shared GPU", false, "rank 1 on n1 shares the GPU at 0000:17:00.0");
    places[2].idle_gpus = 2;
    expect("idle GPUs", false, "rank 2 on n2 sees 2 GPUs");
    places[3] = (rf_place){.nvlink = true, .core_count = 1, .share = 1, .idle_cores = 7};
    expect("confined rank", false, "rank 3 on n2 to 1 core while 7 stand idle. Pass --bind-to none");
    places[3].share = 1;
    expect("too few cores", false, "raise --cpus-per-task");
    places[0].far = true;
    expect("far GPU", false, "--cpu-bind=none");
    places[0].blind = true;
    expect("hidden peer", false, "CUDA_VISIBLE_DEVICES hides");
    places[0].blind = places[0].isolated = true;
    job.transport = "mpi";
    expect("hidden peer", false, "NCCL fails between such ranks. Ask Slurm for --gpus-per-node");
}

static void what_a_container_or_a_site_withholds_is_named(void **state) {
    (void)state;
    heal();
    facts[2].network.shared_bytes = 64 << 20;
    expect("shared memory", false, "/dev/shm on n2 has 64");
    facts[1].network.locked_bytes = 8 << 20;
    expect("locked memory", false, "ulimit -l unlimited");
    job.mpi_over_tcp = true;
    expect("MPI on TCP", false, "MPI_THREAD_MULTIPLE");
    links[1].tcp = true;
    expect("NCCL on TCP", false, "from n1 to n2");
}

static void tcp_and_little_locked_memory_are_normal_on_ethernet(void **state) {
    (void)state;
    heal();
    job.mpi_over_tcp = links[1].tcp = links[3].tcp = true;
    for (int rank = 0; rank < RANKS; rank++) facts[rank].network = (rf_host_network){.shared_bytes = 1e11};
    rf_diagnose(&job, &findings);
    assert_int_equal(findings.count, 0);
}

static void differences_between_ranks_are_named(void **state) {
    (void)state;
    heal();
    facts[2].versions = (rf_versions){.of[RF_LIBRARIES - 1] = "2.19.3"};
    expect("mixed versions", false, "nccl is '' for rank 0 on n1, but '2.19.3' for rank 2 on n2");
    facts[2].network.rdma_ports = facts[3].network.rdma_ports = 0;
    expect("mixed networks", false, "n1 has InfiniBand or RoCE, but n2 has no active port");
    facts[1] = (rf_rank_facts){.device = "H100", .warning = "it uses mma.", .network = HEALTHY_HOST};
    expect("slower kernel", false, "rank 1 on n1: it uses mma.");
    facts[3] = (rf_rank_facts){.device = "A6000", .network = HEALTHY_HOST};
    expect("mixed GPUs", false, "H100, but that of rank 3 is A6000");
}

static void a_link_is_slow_beside_its_kind_or_for_any_gpu(void **state) {
    (void)state;
    heal();
    set_speed(3, 5);
    expect("slow link", false, "rank 3 on n2 to rank 0 on n1 carries 5 GB/s, where others over network carry 20");
    set_speed(1, 1);
    set_speed(3, 1);
    expect("slow link", false, "NCCL_SOCKET_IFNAME");
    assert_int_equal(findings.at[0].count, 2);
}

static void faults_come_first(void **state) {
    (void)state;
    heal();
    places[0].far = true;
    links[3].wrong_bytes = 1;
    rf_diagnose(&job, &findings);
    assert_true(findings.count == 2 && findings.at[0].fault && !findings.at[1].fault);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_healthy_cluster_has_no_finding),
        cmocka_unit_test(faults_are_named),
        cmocka_unit_test(poor_places_are_named),
        cmocka_unit_test(what_a_container_or_a_site_withholds_is_named),
        cmocka_unit_test(tcp_and_little_locked_memory_are_normal_on_ethernet),
        cmocka_unit_test(differences_between_ranks_are_named),
        cmocka_unit_test(a_link_is_slow_beside_its_kind_or_for_any_gpu),
        cmocka_unit_test(faults_come_first),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
