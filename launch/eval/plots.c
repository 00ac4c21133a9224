/* The figures are in launch/report/. This file goes with the card. */
#include "launch/eval/table.h"
