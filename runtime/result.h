/* Gathering what the ranks computed and measured into an rf_result. */
#ifndef RF_RUNTIME_RESULT_H
#define RF_RUNTIME_RESULT_H

#include "runtime/method.h"
#include "runtime/reply.h"

/* One rank's passes, summed. */
typedef struct {
    rf_rank_result rank;
    uint64_t tiles_causal;
    double select_seconds, generate_seconds, linear_seconds;
} rf_rank_totals;

rf_status rf_totals_add(rf_rank_totals *totals, const rf_pass *pass);

/* A result with so many empty replies. Free it after a failure too. */
rf_status rf_result_new(const rf_engine *engine, int requests, rf_result **result);
rf_reply *rf_result_replies(rf_result *result);

/* What all ranks together spent in the projections, the MLP and the head, which no attention method shortens. */
double rf_result_linear_seconds(const rf_result *result);

/* Collective. Gives all ranks the root's replies, and sums up their totals. longest: the prompt for which the ranks'
 * speeds are stated. */
rf_status rf_result_finish(rf_engine *engine, int root, rf_rank_totals mine, const rf_method_setup *method, int longest,
                           rf_result *result);

/* Collective. All that, for the pass of one prompt. Fails if the logits or the log-probabilities are not finite. */
rf_status rf_collect_result(rf_engine *engine, const rf_pass *pass, const rf_method_setup *method, rf_result **result);

#endif
