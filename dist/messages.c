#include "dist/messages.h"

#include <limits.h>

#include "base/sizes.h"
#include "dist/requests.h"

struct rf_message {
    char *data;
    MPI_Request request;
    rf_message *next;
};

static rf_status poll_unread(void *context, rf_wait_state *state) {
    rf_message_queue *messages = context;
    for (rf_message **link = &messages->unread, *message = NULL; (message = *link);) {
        int read = 0;
        MPI_Test(&message->request, &read, MPI_STATUS_IGNORE);
        if (!read) {
            link = &message->next;
            continue;
        }
        *link = message->next;
        free(message->data);
        free(message);
    }
    *state = messages->unread ? RF_WAIT_ON_RANKS : RF_WAIT_OVER;
    return RF_OK;
}

static rf_status vital(const rf_message_queue *messages, rf_status status) {
    if (status != RF_OK) messages->world->broken = true;
    return status;
}

rf_status rf_message_send(rf_message_queue *messages, char *data, size_t bytes) {
    if (bytes > INT_MAX)
        return vital(messages, rf_fail("results of %zu bytes are more than one MPI message holds.", bytes));
    rf_message *message = NULL;
    RF_TRY(vital(messages, RF_NEW(message, 1)));
    *message = (rf_message){data, MPI_REQUEST_NULL, messages->unread};
    messages->unread = message;
    MPI_Isend(data, (int)bytes, MPI_BYTE, 0, RF_MESSAGE_TAG, messages->world->comm, &message->request);
    return poll_unread(messages, &(rf_wait_state){RF_WAIT_OVER});
}

rf_status rf_messages_flush(rf_message_queue *messages) { return rf_wait(messages->world, poll_unread, messages); }

typedef struct {
    MPI_Comm comm;
    MPI_Status envelope;
} letter_box;

static rf_status poll_box(void *context, rf_wait_state *state) {
    letter_box *box = context;
    int come = 0;
    MPI_Iprobe(MPI_ANY_SOURCE, RF_MESSAGE_TAG, box->comm, &come, &box->envelope);
    *state = come ? RF_WAIT_OVER : RF_WAIT_ON_RANKS;
    return RF_OK;
}

rf_status rf_message_take(rf_message_queue *messages, bool wait, char **data, size_t *bytes) {
    letter_box box = {.comm = messages->world->comm};
    rf_wait_state state = RF_WAIT_OVER;
    *data = NULL;
    RF_TRY(wait ? rf_wait(messages->world, poll_box, &box) : poll_box(&box, &state));
    if (state != RF_WAIT_OVER) return RF_OK;

    int count = 0;
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Get_count(&box.envelope, MPI_BYTE, &count);
    *bytes = (size_t)count;
    RF_TRY(vital(messages, RF_NEW(*data, count)));
    MPI_Irecv(*data, count, MPI_BYTE, box.envelope.MPI_SOURCE, RF_MESSAGE_TAG, box.comm, &request);
    return rf_wait_request(messages->world, &request);
}
