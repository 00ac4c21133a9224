/* A log that a job resumes from: JSON Lines, with a line for each piece of work that is done. One job at a time writes
 * it, and however that job ends, the lines that it added are whole or the next job removes them. */
#ifndef RF_BASE_LOG_H
#define RF_BASE_LOG_H

#include "base/file.h"
#include "base/json.h"

enum { RF_LOG_LINE_MIB = 64 };

typedef struct {
    const char *first_key; /* of every line, by which a torn line is told from a stranger's */
    const char *noun;      /* what a line is, as "a result" */
    const char *flag;      /* that names the file */
    bool ascii;            /* other characters are written as \uXXXX */
    bool exact;            /* reals keep all their digits, and not just ten */
} rf_log_format;

/* Start it zeroed, and close it after a failure too. */
typedef struct {
    const rf_log_format *format;
    FILE *stream;
    rf_path path;
    int lines;    /* read so far */
    bool foreign; /* the last of them is a stranger's */
} rf_log;

/* Creates the file if need be, locks it, and hands each line to `take`, whose refusal it prefixes with the file and the
 * line. A torn last line goes. Anything else that is no JSON object stays, and the file is refused. */
rf_status rf_log_open(rf_log *log, const rf_log_format *format, const char *path, rf_take_object *take, void *context);

/* For `take`: refuses the line in hand as none of ringfill's. fault: a phrase. */
rf_status rf_log_refuse_line(rf_log *log, const char *fault);

/* Adds a line, and releases the object; NULL stands for one that could not be built. Once this returns, the line
 * outlasts the job. A failure leaves the file as it was. */
rf_status rf_log_add(rf_log *log, json_t *line);

/* Makes the lines so far outlast the host, and reports what the file system failed to write. Call it before the work
 * counts as done. */
rf_status rf_log_sync(rf_log *log);

/* Deletes and closes a log whose work is saved elsewhere. */
void rf_log_remove(rf_log *log);

void rf_log_close(rf_log *log);

#endif
