/* One call of rf_run, as the files of this folder share it. */
#ifndef RF_LAUNCH_RUN_JOB_H
#define RF_LAUNCH_RUN_JOB_H

#include "dist/mail.h"
#include "launch/result.h"
#include "model/decode.h"

typedef struct {
    rf_engine *engine;
    const rf_run_options *options;
    bool batch;

    rf_kv_source cache; /* its file is NULL without --kv-in */
    rf_prompts prompts;
    rf_method_setup method;
    rf_generation generation;
    rf_power *powers;
    rf_agenda agenda;

    rf_account account;
    rf_timeline timeline; /* all tasks' spans, for a trace */
    rf_mail mail;

    /* On rank 0, where a request is done once its reply has an id. */
    rf_result *result;
    FILE *journal;
    struct {
        int first, whole; /* tokens: where its text is spelled from, and where a character last ended */
        size_t bytes;     /* of that text, shown so far */
    } streamed;           /* of a lone request */
} rf_run_job;

/* ---- tasks.c ---- */

/* Collective. Runs the agenda, and leaves the replies on rank 0. A rank that is told to stop is no failure here. */
rf_status rf_run_tasks(rf_run_job *job);

/* ---- answers.c ---- */

/* Collective. Reads how the model chooses tokens and stops, if any request generates. */
rf_status rf_answers_prepare(rf_run_job *job);

/* Collective over the pass's ring. Sets the replies' generated ids, and calls `stepped` after each token. */
rf_status rf_answers_generate(rf_run_job *job, const rf_pass *pass, rf_reply *replies, void (*stepped)(void *),
                              void *context);

/* On rank 0. Gives a reply its request's id and its texts, and so makes it done. */
rf_status rf_answers_spell(rf_run_job *job, int request);

/* ---- caches.c ---- */

/* Collective. Opens --kv-in on every rank, and checks all of it. */
rf_status rf_cache_open(rf_run_job *job);

/* Where --kv-out puts a request's cache. */
rf_status rf_cache_path(const rf_run_job *job, int request, rf_path *path);

/* On rank 0. Refuses a --kv-out that cannot be written, and makes a batch's folder. */
rf_status rf_caches_check(const rf_run_job *job);

/* The files that a pass writes, one for each sequence. After an error this rank writes no more, and keeps the message.
 */
typedef struct {
    const rf_pass *pass;
    int count;
    rf_kv_target *targets;
    rf_path *paths;
    rf_sparsity_name attention;
    char *rows; /* a layer's, on the host */
    rf_status status;
    char message[RF_MESSAGE_BYTES];
} rf_saving;

/* `open` and `commit` are collective over the pass's ring. All three give this rank's own status. */
rf_status rf_saving_open(const rf_run_job *job, const rf_pass *pass, rf_saving *saving);
void rf_saving_layer(rf_saving *saving, int layer);
rf_status rf_saving_commit(rf_saving *saving, const rf_reply *replies, bool *saved); /* of those that are finite */
void rf_saving_close(rf_saving *saving);

/* ---- journal.c: --results-out, on rank 0 ---- */

/* With --resume, it also fills in the replies that the file holds. */
rf_status rf_journal_open(rf_run_job *job);
rf_status rf_journal_add(const rf_run_job *job, int request);
rf_status rf_journal_sync(const rf_run_job *job);

#endif
