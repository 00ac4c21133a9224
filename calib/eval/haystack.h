/* Retrieval tests in the manner of RULER: numbers hidden in a long text, and a question about them. */
#ifndef RF_CALIB_EVAL_HAYSTACK_H
#define RF_CALIB_EVAL_HAYSTACK_H

#include "model/tokenizer/lists.h"
#include "model/tokenizer/tokenizer.h"

/* One needle; several keys, of which one is asked for; one key with several values, of which all are. */
typedef enum { RF_SINGLE_KEY, RF_MULTI_KEY, RF_MULTI_VALUE } rf_needle_kind;

/* By kind, then NULL. */
extern const char *const rf_needle_names[];

enum { RF_MOST_NEEDLES = 16 };

/* It owns nothing. */
typedef struct {
    const rf_tokenizer *tokenizer;
    bool chat;          /* needs rf_tokenizer_use_chat */
    const int32_t *ids; /* a prompt takes a seeded stretch of them, and starts again at their end */
    int64_t count;
} rf_haystack;

/* All that a prompt depends on, beside the haystack. */
typedef struct {
    rf_needle_kind kind;
    int needles; /* of the two kinds that have several */
    int tokens;  /* of the prompt, exactly */
    int depth;   /* of the first needle that is asked for, in percent of the haystack; any others lie at random */
    int sample;
    uint64_t seed;
    bool as_ruler; /* the prompt ends before the space that leads up to the number */
} rf_needle_case;

typedef struct {
    rf_ids ids; /* they end with the first words of the answer */
    int value_count;
    char values[RF_MOST_NEEDLES][8]; /* that the answer must hold */
} rf_needle_prompt;

/* Refuses too few tokens for the needles and the question. Free prompt->ids.at after a failure too. */
rf_status rf_needle_make(const rf_haystack *haystack, rf_needle_case wanted, rf_needle_prompt *prompt);

/* The share of the values that an answer holds. */
double rf_needle_score(const rf_needle_prompt *prompt, const char *answer);

/* Enough tokens to generate for a right answer. */
int rf_needle_answer_tokens(rf_needle_kind kind, int needles);

/* Appends seeded sentences that hold no number and no key, over 128K tokens of them, and then a NUL. */
rf_status rf_needle_filler(uint64_t seed, rf_chars *text);

#endif
