/* The life of the process: MPI, signals and the exit status. */
#ifndef RF_LAUNCH_CLI_PROCESS_H
#define RF_LAUNCH_CLI_PROCESS_H

#include <stdbool.h>

#include "ringfill/status.h"

/* Starts MPI for a collective command, and for any command under a launcher, where one rank must speak for all. */
rf_status rf_process_start(bool collective, char **argv);

/* Whether this is rank 0, or alone. */
bool rf_process_speaks(void);

/* Called once by a collective command, with the outcome of reading its flags: all ranks go on, or none does. */
rf_status rf_process_agree(const char *command, rf_status mine);

/* Checks that all standard output was written, prints the message of a failure, once for the job, and stops MPI.
 * Returns the exit status. */
int rf_process_end(rf_status status);

#endif
