/* Added tokens, such as <|im_start|>: they are picked out of the text whole, before it is cut into words. */
#ifndef RF_MODEL_TOKENIZER_ADDED_H
#define RF_MODEL_TOKENIZER_ADDED_H

#include "model/tokenizer/bpe.h"
#include "model/tokenizer/normalizer.h"

typedef struct {
    rf_view text;     /* once indexed, in its normal form if `normalized` */
    rf_chars storage; /* for that form */
    int32_t id;
    bool normalized, single_word, lstrip, rstrip;
    bool special;
    bool control; /* it is special, or looks it, as <think> does */
} rf_added_token;

typedef struct {
    int32_t child, sibling; /* 0 if there is none */
    int32_t token;          /* the one that ends here, or -1 */
    char byte;
} rf_trie_node;

typedef struct {
    RF_LIST(rf_added_token) tokens;
    int32_t next_id;
    RF_LIST(rf_trie_node) nodes; /* three tries: to search the raw text and the normalized, and to find a content */
    int32_t *places;             /* by id, once indexed: one more than the token's place in `tokens`, or 0 */
} rf_added;

/* Reads the added_tokens of tokenizer.json. */
rf_status rf_added_read(rf_added *added, const rf_vocabulary *vocabulary, const json_t *list);

/* Adds those that tokenizer_config.json lists or names, as transformers does. */
rf_status rf_added_read_config(rf_added *added, const rf_vocabulary *vocabulary, json_t *config);

/* Readies the searches, once all tokens are in. */
rf_status rf_added_index(rf_added *added, const rf_normalizer *normalizer);
void rf_added_free(rf_added *added);

/* NULL if no added token has this id. */
const rf_added_token *rf_added_by_id(const rf_added *added, int32_t id);

/* The one that a field of the config names, as a string or an object; or NULL. */
const rf_added_token *rf_added_named(const rf_added *added, const json_t *field);

/* A pass over a text. Set the first three fields and zero the rest. */
typedef struct {
    rf_view text;
    bool normalized;
    rf_view literal; /* a part of the text, or empty: no control token may overlap it */
    size_t searched, taken;
} rf_added_search;

/* Gives the next token, the longest of the leftmost, and the plain text before it. At the end *id is -1, and *before
 * is the rest of the text. */
void rf_added_next(const rf_added *added, rf_added_search *search, rf_view *before, int32_t *id);

#endif
