#include "launch/doctor/versions.h"

#include <dnnl.h>
#include <hwloc.h>
#include <stdio.h>
#include <string.h>

#include "dist/transport.h"
#include "kernels/survey.h"
#include "ringfill.h"

enum { RINGFILL, MPI, HWLOC, ONEDNN, CUDA, DRIVER, CUBLAS, NCCL, CAPACITY = sizeof((rf_versions *)NULL)->of[0] };

const char *const rf_library_names[] = {"ringfill", "mpi", "hwloc", "onednn", "cuda", "driver", "cublas", "nccl"};

static void read_mpi(char *text) {
    char all[MPI_MAX_LIBRARY_VERSION_STRING];
    int length = 0;
    MPI_Get_library_version(all, &length);
    snprintf(text, CAPACITY, "%.*s", (int)strcspn(all, ",\n"), all);
    for (char *tab = strchr(text, '\t'); tab; tab = strchr(tab, '\t')) *tab = ' ';
}

/* hwloc tells its release only as a note on a topology. */
static void read_hwloc(char *text) {
    hwloc_topology_t topology = NULL;
    if (hwloc_topology_init(&topology) != 0) return;
    if (hwloc_topology_set_synthetic(topology, "pu:1") == 0 && hwloc_topology_load(topology) == 0) {
        const char *release = hwloc_obj_get_info_by_name(hwloc_get_root_obj(topology), "hwlocVersion");
        snprintf(text, CAPACITY, "%s", release ? release : "");
    }
    hwloc_topology_destroy(topology);
}

static void spell_cuda(char *text, int version) {
    if (version > 0) snprintf(text, CAPACITY, "%d.%d", version / 1000, version % 1000 / 10);
}

static void spell(char *text, int major, int minor, int patch) {
    if (major > 0) snprintf(text, CAPACITY, "%d.%d.%d", major, minor, patch);
}

rf_versions rf_read_versions(void) {
    rf_versions versions = {0};
    const rf_cuda_versions cuda = rf_cuda_read_versions();
    snprintf(versions.of[RINGFILL], CAPACITY, "%s", rf_version());
    read_mpi(versions.of[MPI]);
    read_hwloc(versions.of[HWLOC]);
    spell(versions.of[ONEDNN], dnnl_version()->major, dnnl_version()->minor, dnnl_version()->patch);
    spell_cuda(versions.of[CUDA], cuda.runtime);
    spell_cuda(versions.of[DRIVER], cuda.driver);
    spell(versions.of[CUBLAS], cuda.cublas[0], cuda.cublas[1], cuda.cublas[2]);
    snprintf(versions.of[NCCL], CAPACITY, "%s", rf_nccl_version().text);
    return versions;
}
