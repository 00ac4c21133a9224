/* MPI requests, waited for through rf_wait. Private to dist/. */
#ifndef RF_DIST_REQUESTS_H
#define RF_DIST_REQUESTS_H

#include "dist/world.h"

enum { RF_GROUP_TAG, RF_MESSAGE_TAG }; /* on the world's communicator */

rf_status rf_wait_request(rf_world *world, MPI_Request *request);

/* Collective. Errors on the copy are fatal, so no MPI call on it needs its result checked. */
rf_status rf_duplicate_comm(rf_world *world, MPI_Comm comm, MPI_Comm *copy);

#endif
