/* Keeps a job from writing over a file that it reads, or one output over another. Before the heavy work, the rank that
 * writes names every file of the job, in any order. Files are compared by device and inode, so no link or spelling
 * hides one; a file that does not exist yet, by its folder and name. */
#ifndef RF_BASE_GUARD_H
#define RF_BASE_GUARD_H

#include <jansson.h>

#include "base/file.h"

/* Start it zeroed, and close it after a failure too. */
typedef struct {
    json_t *claims; /* from a file's identity to its flag and whether it is written */
} rf_guard;

/* In all three, `flag` is for the message, and a NULL path is passed over. */

/* A file that the job reads. "-" is standard input. */
rf_status rf_guard_input(rf_guard *guard, const char *flag, const char *path);

/* A file that the job will write through a draft. Also refuses one that cannot be written, or that standard output or
 * standard error goes to. Name each once. */
rf_status rf_guard_output(rf_guard *guard, const char *flag, const char *path);

/* The same, for a file that the job reads and adds to, whose folder need not be writable. */
rf_status rf_guard_log(rf_guard *guard, const char *flag, const char *path);

void rf_guard_close(rf_guard *guard);

#endif
