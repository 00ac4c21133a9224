/* Messages to rank 0, which reads them when it has time. A sender never waits for it. */
#ifndef RF_DIST_MESSAGES_H
#define RF_DIST_MESSAGES_H

#include "dist/world.h"

typedef struct rf_message rf_message;

typedef struct {
    rf_world *world;
    rf_message *unread; /* of this rank's */
} rf_message_queue;

/* A failure of any of these breaks the world. */

/* Takes the data, and frees it once it has been read. One rank's messages arrive in order. */
rf_status rf_message_send(rf_message_queue *messages, char *data, size_t bytes);

/* Waits until all of this rank's have been read. */
rf_status rf_messages_flush(rf_message_queue *messages);

/* On rank 0. Without `wait`, *data is NULL if no message has come. The caller frees it. */
rf_status rf_message_take(rf_message_queue *messages, bool wait, char **data, size_t *bytes);

#endif
