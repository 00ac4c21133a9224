/* The folder where calibrations are kept, by model and length, unless the user names a file. */
#ifndef RF_CALIB_STORE_H
#define RF_CALIB_STORE_H

#include <stdbool.h>
#include <stdint.h>

#include "base/file.h"

/* It may not exist yet. */
rf_status rf_store_folder(rf_path *folder);

/* Where a new calibration goes. Makes the folder. */
rf_status rf_store_path(uint64_t fingerprint, int length, rf_path *path);

/* The model's shortest calibration that covers so many tokens, or else its longest. With `tuned`, only those that hold
 * a tuned mix count. */
rf_status rf_store_find(uint64_t fingerprint, int tokens, bool tuned, rf_path *path);

#endif
