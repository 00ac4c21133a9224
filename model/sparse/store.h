/* The calibrations that a job may take: the file that the user names, or the model's in the cache folder. A new one
 * never destroys an earlier one. */
#ifndef RF_MODEL_SPARSE_STORE_H
#define RF_MODEL_SPARSE_STORE_H

#include "base/file.h"
#include "model/sparse/calibration.h"

/* The cache folder, which may not exist yet. */
rf_status rf_store_folder(rf_path *folder);

/* What a file's name and header say. */
typedef struct {
    rf_path path;
    int length;
    int serial; /* among the model's of that length: the newest has the highest */
    bool tuned;
    int levels;
    int32_t keep[RF_MAX_LEVELS];
} rf_store_entry;

typedef struct {
    const rf_checkpoint *model; /* with its weights hashed */
    const char *named;          /* the file of --calibration, or NULL */
    rf_path folder;
    rf_store_entry *at;
    int count;
    int strangers; /* files that were left out, since they have the model's fingerprint and other weights */
} rf_store;

/* Close it after a failure too. */
rf_status rf_store_open(const rf_checkpoint *model, const char *named, rf_store *store);
void rf_store_close(rf_store *store);

/* Leaves only the calibrations that a job began with, and refuses if one is gone. hashes: an object whose keys are
 * theirs. Where the named file has since been replaced, the earlier one takes its place. */
rf_status rf_store_narrow(rf_store *store, json_t *hashes);

/* The shortest that covers so many tokens, or else the longest, and of those the newest. One that holds the sparsity's
 * mix or level goes before any that does not. */
rf_status rf_store_choose(const rf_store *store, const rf_sparsity *sparsity, int tokens, int *entry);

/* Saves a calibration in the cache, under a name that no other has, unless it is the newest there already. scratch: a
 * path on the same file system. */
rf_status rf_store_add(const rf_checkpoint *model, const rf_calibration *calibration, const char *scratch,
                       rf_path *path);

/* Saves one where the user says. If a different one is there, it stays beside it as *earlier; else that is empty. */
rf_status rf_store_replace(const rf_checkpoint *model, const rf_calibration *calibration, const char *path,
                           rf_path *earlier);

#endif
