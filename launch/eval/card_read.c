/* The reader is base/table_file.c. This file goes with the rest of the card. */
#include "launch/eval/card.h"
