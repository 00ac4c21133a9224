#include "calib/store.h"

#include <dirent.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "base/safetensors.h"
#include "base/text.h"

static const char *setting(const char *name) {
    const char *value = getenv(name);
    return value && value[0] ? value : NULL;
}

rf_status rf_store_folder(rf_path *folder) {
    const char *own = setting("RINGFILL_CACHE");
    const char *xdg = setting("XDG_CACHE_HOME");
    const char *home = setting("HOME");
    if (own) return rf_path_format(folder, "%s", own);
    if (xdg) return rf_path_format(folder, "%s/ringfill", xdg);
    if (home) return rf_path_format(folder, "%s/.cache/ringfill", home);
    return rf_refuse("there is no folder for calibrations, since HOME is not set. Set RINGFILL_CACHE.");
}

static rf_status name_file(const rf_path *folder, uint64_t fingerprint, long length, rf_path *path) {
    return rf_path_format(path, "%s/%s-%ld.safetensors", folder->text, rf_hex(fingerprint).text, length);
}

rf_status rf_store_path(uint64_t fingerprint, int length, rf_path *path) {
    rf_path folder;
    RF_TRY(rf_store_folder(&folder));
    RF_TRY(rf_make_folders(folder.text));
    return name_file(&folder, fingerprint, length, path);
}

/* The length in a file's name, or 0 if it is not one of this model's. */
static long length_of(const char *name, uint64_t fingerprint) {
    const rf_label prefix = rf_hex(fingerprint);
    const size_t size = strlen(prefix.text);
    if (strncmp(name, prefix.text, size) != 0 || name[size] != '-') return 0;
    char *end = NULL;
    const long length = strtol(name + size + 1, &end, 10);
    return strcmp(end, ".safetensors") == 0 ? length : 0;
}

static bool holds_mix(const rf_path *folder, const char *name) {
    rf_path path;
    rf_safetensors *file = NULL;
    if (rf_path_format(&path, "%s/%s", folder->text, name) != RF_OK || rf_safetensors_open(path.text, &file) != RF_OK)
        return false;
    const bool holds = rf_safetensors_metadata(file, "tuned") != NULL;
    rf_safetensors_close(file);
    return holds;
}

rf_status rf_store_find(uint64_t fingerprint, int tokens, bool tuned, rf_path *path) {
    rf_path folder;
    RF_TRY(rf_store_folder(&folder));
    long best = 0;
    DIR *listing = opendir(folder.text);
    for (const struct dirent *entry = NULL; listing && (entry = readdir(listing));) {
        const long length = length_of(entry->d_name, fingerprint);
        if (length > 0 && tuned && !holds_mix(&folder, entry->d_name)) continue;
        if (best < tokens ? length > best : length >= tokens && length < best) best = length;
    }
    if (listing) closedir(listing);
    if (best == 0 && tuned)
        return rf_refuse(
            "%s holds no tuned mix for this model. Run `ringfill calibrate` with --max-loss, such as 1%%, or name a "
            "file with --calibration.",
            folder.text);
    if (best == 0)
        return rf_refuse(
            "%s holds no calibration for this model. Run `ringfill calibrate` with the same --model and "
            "--rope-scaling, or name a file with --calibration.",
            folder.text);
    return name_file(&folder, fingerprint, best, path);
}
