#include "launch/study/origin.h"

#include <stdlib.h>
#include <time.h>

#include "commit.h"
#include "launch/doctor/versions.h"

rf_origin rf_origin_now(const rf_engine *engine) {
    rf_origin origin = {.model = engine->model};
    const time_t now = time(NULL);
    struct tm utc;
    strftime(origin.started.text, sizeof origin.started.text, "%Y-%m-%dT%H:%M:%SZ", gmtime_r(&now, &utc));

    const rf_versions versions = rf_read_versions();
    for (int i = 0; i < RF_LIBRARIES; i++) {
        const size_t used = strlen(origin.libraries);
        if (versions.of[i][0] && !rf_same(rf_library_names[i], "ringfill"))
            snprintf(origin.libraries + used, sizeof origin.libraries - used, "%s%s: %s", used ? " / " : "",
                     rf_library_names[i], versions.of[i]);
    }
    return origin;
}

rf_row rf_origin_row(const rf_engine *engine, const rf_origin *origin) {
    const char *job = getenv("SLURM_JOB_ID");
    const rf_provenance model = rf_checkpoint_provenance(origin->model);
    rf_row row;
    rf_row_clear(&rf_study_format, &row);
    row.weights = origin->model->stored ? "checkpoint" : "synthetic";
    row.fingerprint = model.fingerprint;
    if (model.weights_hash && origin->model->stored) row.weights_hash = model.weights_hash;
    if (model.rope_scaling) row.rope = model.rope_scaling;
    row.hardware = strstr(engine->device->name, "emulated") ? "emulated" : "real";
    row.dtype = rf_dtype_name(engine->device->dtype);
    row.kernel = engine->device->kernel;
    row.transport = engine->transport->ops->name;
    row.started = origin->started.text;
    row.job_id = job ? job : "";
    row.ringfill = rf_version();
    row.commit = RINGFILL_COMMIT;
    row.libraries = origin->libraries;
    return row;
}
