/* What `report` draws. A figure points into its subject, and has no panels where there is nothing to plot. */
#ifndef RF_LAUNCH_REPORT_FIGURES_H
#define RF_LAUNCH_REPORT_FIGURES_H

#include "calib/eval/map.h"
#include "launch/report/eval_chart.h"
#include "launch/report/page.h"
#include "launch/report/scaling.h"

rf_figure rf_throughput_figure(const rf_scaling_chart *study);
rf_figure rf_efficiency_figure(const rf_scaling_chart *study);
rf_figure rf_breakdown_figure(const rf_scaling_chart *study);

rf_figure rf_quality_figure(const rf_eval_chart *quality);
rf_figure rf_needles_figure(const rf_eval_chart *needles);

typedef struct {
    rf_map *at;
    int count;
} rf_maps;

rf_figure rf_tiles_figure(const rf_maps *maps);

#endif
