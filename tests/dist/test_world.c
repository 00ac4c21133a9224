/* What MPI would abort on, or silently get wrong, is refused first. MPI starts once, so the cases run in order. */
#include <limits.h>
#include <stdlib.h>

#include "dist/messages.h"
#include "tests/unit.h"

static rf_world world;

static rf_status open_on(MPI_Comm comm) { return rf_world_open(comm, RF_DEFAULT_STALL_TIMEOUT, NULL, NULL, &world); }

static void before_mpi_starts(void **unused) {
    (void)unused;
    assert_refused(open_on(MPI_COMM_WORLD), "MPI_THREAD_MULTIPLE");
}

static void while_it_runs(void **unused) {
    (void)unused;
    MPI_Init_thread(NULL, NULL, MPI_THREAD_MULTIPLE, &(int){0});
    assert_refused(open_on(MPI_COMM_NULL), "MPI_COMM_NULL");
    assert_ok(open_on(MPI_COMM_WORLD));
    assert_int_equal(rf_message_send(&(rf_message_queue){.world = &world}, NULL, (size_t)INT_MAX + 1), RF_FAILED);
    assert_true(world.broken);
    rf_world_close(&world);
}

static void after_it_ends(void **unused) {
    (void)unused;
    MPI_Finalize();
    assert_refused(open_on(MPI_COMM_WORLD), "finalized");
}

int main(void) {
    setenv("OMPI_MCA_ess_singleton_isolated", "1", 0);
    setenv("OMPI_MCA_orte_create_session_dirs", "0", 0);
    const struct CMUnitTest tests[] = {cmocka_unit_test(before_mpi_starts), cmocka_unit_test(while_it_runs),
                                       cmocka_unit_test(after_it_ends)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
