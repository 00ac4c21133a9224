/* The cgroup files from which placement learns of a limit that no binding shows. */
#include <math.h>
#include <sys/stat.h>

#include "base/quota.h"
#include "tests/base/scratch.h"

static void put(const char *path, const char *text) {
    rf_path folder;
    for (const char *slash = strchr(path, '/'); slash; slash = strchr(slash + 1, '/')) {
        assert_ok(rf_path_format(&folder, "%.*s", (int)(slash - path), path));
        mkdir(folder.text, 0700);
    }
    put_text(path, text);
}

static void version_2_takes_the_tightest_group(void **state) {
    (void)state;
    put("sys/fs/cgroup/job/cpu.max", "250000 100000\n");
    put("sys/fs/cgroup/job/a/cpu.max", "max 100000\n");
    put("sys/fs/cgroup/job/b/cpu.max", "400000 100000\n");
    put("sys/fs/cgroup/job/c/cpu.max", "5000 10000\n");
    put("proc/self/cgroup", "0::/job/a\n");
    const rf_limit a = rf_cpu_quota(".");
    put("proc/self/cgroup", "0::/job/b\n");
    const rf_limit b = rf_cpu_quota(".");
    put("proc/self/cgroup", "0::/job/c\n");
    const rf_limit c = rf_cpu_quota(".");
    assert_true(a.amount == 2.5 && b.amount == 2.5 && c.amount == 0.5);
    assert_true(a.group == b.group && a.group != c.group);
}

/* There the mount is the group itself, and the group's path leads nowhere. */
static void version_1_in_a_container(void **state) {
    (void)state;
    put("proc/self/cgroup", "5:memory:/docker/x\n4:cpu,cpuacct:/docker/x\n0::/\n");
    put("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000\n");
    put("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "300000\n");
    assert_true(rf_cpu_quota(".").amount == 3);
    put("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "-1\n");
    assert_true(isinf(rf_cpu_quota(".").amount));
}

static void no_cgroups_set_no_limit(void **state) {
    (void)state;
    assert_true(isinf(rf_cpu_quota(".").amount));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(version_2_takes_the_tightest_group),
        scratch_test(version_1_in_a_container),
        scratch_test(no_cgroups_set_no_limit),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
