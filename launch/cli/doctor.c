#include "launch/doctor/doctor.h"

#include <hwloc.h>
#include <string.h>

#include "base/sizes.h"
#include "launch/cli/commands.h"
#include "launch/cli/console.h"
#include "launch/cli/job_flags.h"
#include "launch/cli/process.h"
#include "runtime/engine.h"

/* As taskset takes them: 0-15,32-47. */
static rf_item ranges(const cpu_set_t *set) {
    rf_item list = {""};
    hwloc_bitmap_t bitmap = hwloc_bitmap_alloc();
    if (!bitmap) return list;
    for (unsigned index = 0; index < CPU_SETSIZE; index++)
        if (CPU_ISSET(index, set)) hwloc_bitmap_set(bitmap, index);
    hwloc_bitmap_list_snprintf(list.text, sizeof list.text, bitmap);
    hwloc_bitmap_free(bitmap);
    return list;
}

static const char *or_null(const char *text) { return text[0] ? text : NULL; }

static json_t *rank_json(const rf_examination *job, int rank) {
    const rf_rank_facts *facts = &job->facts[rank];
    const rf_place *place = &job->places[rank];
    json_t *versions = json_object();
    json_t *checks = json_array();
    for (int library = 0; library < RF_LIBRARIES; library++)
        json_object_set_new(versions, rf_library_names[library], json_pack("s?", or_null(facts->versions.of[library])));
    for (const rf_kernel_result *result = facts->kernels.at; result < facts->kernels.at + facts->kernels.count;
         result++)
        json_array_append_new(
            checks, json_pack("{ss so so sb}", "name", result->name, "error", rf_json_number(result->error), "bound",
                              rf_json_number(result->bound), "ok", rf_kernel_is_right(result)));
    json_t *gpu = place->gpu < 0 ? json_null()
                                 : json_pack("{si ss ss}", "index", place->gpu, "uuid", facts->uuid, "pci", place->pci);
    return json_pack("{si ss ss so ss si si ss ss so so si so so}", "rank", rank, "host", job->members[rank].host,
                     "device", facts->device, "gpu", gpu, "cpus", ranges(&place->cores).text, "cores",
                     place->core_count, "threads", place->threads, "memory_nodes", ranges(&place->nodes).text, "kernel",
                     facts->kernel, "versions", versions, "checks", checks, "rdma_ports", facts->network.rdma_ports,
                     "shared_bytes", rf_json_number(facts->network.shared_bytes), "locked_bytes",
                     rf_json_number(facts->network.locked_bytes));
}

static json_t *link_json(const rf_examination *job, const rf_link *link) {
    return json_pack("{si si ss sb sI sI so}", "from", link->from, "to", link->to, "over", rf_link_kind(job, link),
                     "tcp", link->tcp, "bytes", (json_int_t)link->bytes, "wrong_bytes", (json_int_t)link->wrong_bytes,
                     "bytes_per_second", rf_json_number(rf_link_speed(link)));
}

static bool has_fault(const rf_findings *findings) { return findings->count > 0 && findings->at[0].fault; }

static rf_status print_json(const rf_examination *job, const rf_findings *findings) {
    json_t *ranks = json_array();
    json_t *links = json_array();
    json_t *list = json_array();
    for (int rank = 0; rank < job->ranks; rank++) json_array_append_new(ranks, rank_json(job, rank));
    for (int ring_rank = 0; ring_rank < job->link_count; ring_rank++)
        json_array_append_new(links, link_json(job, &job->links[ring_rank]));
    for (const rf_finding *finding = findings->at; finding < findings->at + findings->count; finding++)
        json_array_append_new(list, json_pack("{ss sb si ss}", "topic", finding->topic, "fault", finding->fault,
                                              "count", finding->count, "message", finding->text));
    return rf_console_json(json_pack("{si sb ss si ss sb so so so}", "schema", 1, "ok", !has_fault(findings), "device",
                                     job->places[0].gpu < 0 ? "cpu" : "cuda", "ranks", job->ranks, "transport",
                                     job->transport, "mpi_over_tcp", job->mpi_over_tcp, "per_rank", ranks, "links",
                                     links, "findings", list));
}

static void print_ranks(const rf_examination *job) {
    printf("%4s  %-16s %-24s %-13s %-16s %-7s %7s  %s\n", "rank", "host", "device", "pci", "cpus", "memory", "threads",
           "kernels");
    for (int rank = 0; rank < job->ranks; rank++) {
        const rf_rank_facts *facts = &job->facts[rank];
        const rf_place *place = &job->places[rank];
        int right = 0;
        for (int i = 0; i < facts->kernels.count; i++) right += rf_kernel_is_right(&facts->kernels.at[i]);
        printf("%4d  %-16s %-24s %-13s %-16s %-7s %7d  %s, %d of %d right\n", rank, job->members[rank].host,
               facts->device, place->gpu < 0 ? "-" : place->pci, ranges(&place->cores).text, ranges(&place->nodes).text,
               place->threads, facts->kernel, right, facts->kernels.count);
    }
}

/* One line for each run of ranks that agree. */
static void print_versions(const rf_examination *job) {
    putchar('\n');
    for (int first = 0, last = 0; first < job->ranks; first = ++last) {
        const rf_versions *versions = &job->facts[first].versions;
        while (last + 1 < job->ranks && memcmp(versions, &job->facts[last + 1].versions, sizeof *versions) == 0) last++;
        if (last > first)
            printf("ranks %d-%d", first, last);
        else
            printf("rank %d", first);
        for (int library = 0; library < RF_LIBRARIES; library++)
            if (versions->of[library][0])
                printf("%s %s %s", library ? "," : ":", rf_library_names[library], versions->of[library]);
        putchar('\n');
    }
}

static void print_links(const rf_examination *job) {
    if (job->link_count == 0) return;
    printf("\n%4s %4s  %-20s %9s  %s\n", "from", "to", "over", "GB/s", "data");
    for (const rf_link *link = job->links; link < job->links + job->link_count; link++)
        printf("%4d %4d  %-4s %-15s %9.2f  %s\n", link->from, link->to, job->transport,
               link->tcp ? "TCP" : rf_link_kind(job, link), rf_link_speed(link) / 1e9,
               link->wrong_bytes ? "CORRUPTED" : "intact");
    printf("\nMPI's own messages %s TCP.\n", job->mpi_over_tcp ? "go over" : "do not go over");
}

static void print_findings(const rf_findings *findings) {
    putchar('\n');
    for (const rf_finding *finding = findings->at; finding < findings->at + findings->count; finding++) {
        printf("%s, %s: %s", finding->fault ? "FAULT" : "warning", finding->topic, finding->text);
        if (finding->count > 1) printf(" (And %d more like it.)", finding->count - 1);
        putchar('\n');
    }
    if (!has_fault(findings)) puts("No fault found.");
}

static rf_status examine(rf_engine *engine, bool json, rf_examination *job) {
    const bool prints_text = rf_process_speaks() && !json;
    RF_TRY(rf_examine_ranks(engine, job));
    if (prints_text) {
        print_ranks(job);
        print_versions(job);
        fflush(stdout); /* a link that stalls ends the job */
    }
    RF_TRY(rf_examine_links(engine, job));
    rf_findings findings;
    rf_diagnose(job, &findings);
    if (prints_text) {
        print_links(job);
        print_findings(&findings);
    }
    if (rf_process_speaks() && json) RF_TRY(print_json(job, &findings));
    return has_fault(&findings) ? rf_fail("%s", findings.at[0].text) : RF_OK;
}

/* The engine's flags, without those about a prompt's layout. */
static void choose_flags(const rf_job_flags *flags, rf_flag *chosen) {
    for (const rf_flag *flag = flags->engine; flag->name; flag++)
        if (flag->target != &flags->options.layout && flag->target != &flags->options.speeds) *chosen++ = *flag;
}

rf_status rf_doctor_command(int argc, char **argv) {
    rf_job_flags flags;
    rf_job_flags_init(&flags);
    flags.options.callbacks.note = NULL; /* the findings say it all */
    const rf_flag own[] = {{"--json", NULL, rf_set_switch, &flags.json, "print one JSON object"}, {0}};
    rf_flag shared[RF_COUNT(flags.engine)] = {0};
    choose_flags(&flags, shared);
    const rf_usage usage = {
        "doctor", "Checks every rank's device, cores and libraries, and every link.", {own, shared}};
    RF_TRY(rf_process_agree(usage.command, rf_parse_flags(&usage, argc, argv)));

    rf_engine *engine = NULL;
    rf_examination job;
    RF_TRY(rf_engine_open_bare(MPI_COMM_WORLD, &flags.options, &engine));
    const rf_status status = examine(engine, flags.json, &job);
    rf_examination_free(&job);
    rf_close(engine);
    return status;
}
