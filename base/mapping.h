/* A file that is read in place, and that someone may overwrite or cut short meanwhile. */
#ifndef RF_BASE_MAPPING_H
#define RF_BASE_MAPPING_H

#include <stdatomic.h>
#include <sys/stat.h>

#include "base/file.h"

/* Start it zeroed. It must not move in memory while open. */
typedef struct rf_mapping {
    char *data;
    size_t bytes;

    rf_path path;      /* absolute */
    struct stat facts; /* when it was mapped */
    atomic_bool lost;  /* a page could not be read */
    struct rf_mapping *next;
} rf_mapping;

/* Maps a file of at least one byte, read-only. The descriptor may then be closed. Where the file is cut short later,
 * the mapping reads as zeros in place of raising SIGBUS, for which there is a handler while any mapping is open. */
rf_status rf_mapping_open(rf_mapping *mapping, const char *path, int descriptor, size_t bytes);

/* Fails if the file has been written to since, so that what was read may be a blend. Call it before such a result is
 * kept. A file that was deleted, or replaced by renaming, is still mapped whole. */
rf_status rf_mapping_check(const rf_mapping *mapping);

void rf_mapping_close(rf_mapping *mapping);

#endif
