#include "base/quota.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/file.h"

/* The positive number that follows `label` in a small file, or infinity: for no file, no label, "max" or -1. */
static double number_after(const char *folder, const char *file, const char *label) {
    rf_path path;
    char *text = NULL;
    size_t bytes = 0;
    if (rf_path_format(&path, "%s/%s", folder, file) != RF_OK || rf_read_file(path.text, &text, &bytes) != RF_OK)
        return INFINITY;
    const char *place = strstr(text, label);
    const double number = place ? strtod(place + strlen(label), NULL) : 0;
    free(text);
    return number > 0 ? number : INFINITY;
}

static double memory_limit(const char *group) {
    return fmin(number_after(group, "memory.max", ""), number_after(group, "memory.limit_in_bytes", ""));
}

/* A group without a quota gives NaN or infinity, and fmin passes over NaN. */
static double cpu_limit(const char *group) {
    return fmin(number_after(group, "cpu.max", "") / number_after(group, "cpu.max", " "),
                number_after(group, "cpu.cfs_quota_us", "") / number_after(group, "cpu.cfs_period_us", ""));
}

/* Lowers *least to the limit of a group or of any of its ancestors. It cuts `group` short on the way up. */
static void tighten(const char *root, const char *controllers, char *group, double (*limit)(const char *group),
                    rf_limit *least) {
    for (char *end = group + strlen(group); end; end = strrchr(group, '/')) {
        *end = '\0';
        rf_path path;
        if (rf_path_format(&path, "%s/sys/fs/cgroup/%s%s", root, controllers, group) != RF_OK) continue;
        const double amount = limit(path.text);
        struct stat folder;
        if (amount < least->amount && stat(path.text, &folder) == 0) *least = (rf_limit){amount, folder.st_ino};
    }
}

/* The least limit among this process's groups and their ancestors. A line of /proc/self/cgroup is
 * number:controllers:path, and the controllers (none in version 2) name the mount. */
static rf_limit tightest(const char *root, double (*limit)(const char *group)) {
    rf_limit least = {INFINITY, 0};
    rf_path path;
    char *text = NULL;
    size_t bytes = 0;
    if (rf_path_format(&path, "%s/proc/self/cgroup", root) != RF_OK || rf_read_file(path.text, &text, &bytes) != RF_OK)
        return least;

    for (char *rest = text; rest;) {
        char *line = strsep(&rest, "\n");
        strsep(&line, ":"); /* the number */
        if (!line) break;
        const char *controllers = strsep(&line, ":");
        if (line) tighten(root, controllers, line, limit, &least);
    }
    free(text);
    return least;
}

double rf_memory_available(void) {
    return fmin(1024 * number_after("/proc", "meminfo", "MemAvailable:"), tightest("", memory_limit).amount);
}

rf_limit rf_cpu_quota(const char *root) { return tightest(root, cpu_limit); }

double rf_cpus_available(void) { return rf_cpu_quota("").amount; }
