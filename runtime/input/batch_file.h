/* The --batch file: JSON Lines, a request to a line. */
#ifndef RF_RUNTIME_INPUT_BATCH_FILE_H
#define RF_RUNTIME_INPUT_BATCH_FILE_H

#include "runtime/input/request.h"

/* The request and its id are lent for the call. */
typedef rf_status rf_take_request(void *context, const char *id, const rf_request *request);

/* Hands each request of input->batch_file to `take`, with `defaults` for what its line leaves out. A refusal, `take`'s
 * too, gives the first bad line's number and cause, and the numbers of the next few. */
rf_status rf_read_batch_file(const rf_reader *reader, const rf_input *input, const rf_request *defaults,
                             rf_take_request *take, void *context);

#endif
