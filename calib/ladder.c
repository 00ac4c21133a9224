#include "calib/ladder.h"

#include <math.h>
#include <stddef.h>

#include "model/checkpoint/config.h"

/* Always the step of least slope, which walks each layer down its lower convex hull. */
int rf_ladder(const rf_point *points, int layers, int candidates, rf_rung *rungs) {
    int chosen[RF_MAX_LAYERS] = {0};
    double work = 0;
    for (int layer = 0; layer < layers; layer++) work += points[(ptrdiff_t)layer * candidates].work / layers;
    for (int count = 0;; count++) {
        double least = INFINITY;
        for (int layer = 0; layer < layers; layer++) {
            const rf_point *row = points + (ptrdiff_t)layer * candidates, from = row[chosen[layer]];
            for (int to = 0; to < candidates; to++) {
                const double saved = from.work - row[to].work;
                if (!(saved > 0 && (row[to].error - from.error) / saved < least)) continue;
                least = (row[to].error - from.error) / saved;
                rungs[count] = (rf_rung){layer, to, work - saved / layers};
            }
        }
        if (least == INFINITY) return count;
        chosen[rungs[count].layer] = rungs[count].candidate;
        work = rungs[count].work;
    }
}

void rf_climb(const rf_rung *rungs, int count, int layers, int *chosen) {
    for (int layer = 0; layer < layers; layer++) chosen[layer] = 0;
    for (int i = 0; i < count; i++) chosen[rungs[i].layer] = rungs[i].candidate;
}
