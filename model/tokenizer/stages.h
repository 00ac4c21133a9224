/* What a tokenizer is made of, in the order that text meets it. */
#ifndef RF_MODEL_TOKENIZER_STAGES_H
#define RF_MODEL_TOKENIZER_STAGES_H

#include "model/tokenizer/added.h"
#include "model/tokenizer/bpe.h"
#include "model/tokenizer/chat.h"
#include "model/tokenizer/decoder.h"
#include "model/tokenizer/fields.h"
#include "model/tokenizer/normalizer.h"
#include "model/tokenizer/pretokenizer.h"
#include "model/tokenizer/tokenizer.h"

/* The post-processor: the ids that go round the text's own, such as a start token. Its owner frees both lists. */
typedef struct {
    rf_ids lead, trail;
    bool read;
} rf_template;

struct rf_tokenizer {
    rf_added added;
    rf_normalizer normalizer;
    rf_pretokenizer pretokenizer;
    rf_bpe bpe;
    rf_template round;
    rf_decoder decoder;

    /* Once rf_tokenizer_use_chat has been called: */
    rf_chat chat;
    bool *is_control;             /* by id, over the vocabulary */
    json_t *kwargs;               /* with which the chat was last rendered; NULL if that failed */
    rf_encoding opening, closing; /* the chat's, each by itself */

    json_t *json, *config; /* the stages point into these */
};

#endif
