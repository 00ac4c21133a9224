/* One request, from its document and question to its ids. */
#ifndef RF_RUNTIME_INPUT_REQUEST_H
#define RF_RUNTIME_INPUT_REQUEST_H

#include "base/json.h"
#include "model/tokenizer/lists.h"
#include "runtime/input/prompt.h"

enum { RF_MOST_GENERATED = 1 << 24 };

/* It owns nothing. */
typedef struct {
    const char *name; /* of the document, in messages */
    rf_view text;     /* the document is this or `ids`; the other is NULL, and both may be */
    const int32_t *ids;
    int64_t id_count;
    const char *stray_field; /* of a batch's line with neither: one that seems meant to hold the document, or NULL */
    rf_view question;
    bool chat;
    const json_t *kwargs; /* for the chat template, or NULL */
    int generate;
} rf_request;

/* Puts the ids together, with nothing cut. The document lies in [prompt->lead, prompt->document). Free prompt->ids
 * after a failure too. */
rf_status rf_compose(rf_reader *reader, const rf_request *request, rf_cached_prefix prefix, rf_prompt *prompt);

/* Parses a JSON array of ids, or ids apart by white space. Free encoding->ids after a failure too. */
rf_status rf_parse_ids(const char *name, const char *text, size_t bytes, rf_encoding *encoding);
rf_status rf_take_ids(const char *name, const json_t *array, rf_encoding *encoding);

/* Whether it is a JSON number in [least, most] with no fraction, however it is spelled: 300, 300.0, 3e2. */
bool rf_is_whole(const json_t *value, double least, double most);

/* Refuses what cannot be a request's id. */
rf_status rf_copy_id(const char *text, size_t bytes, char id[RF_ID_BYTES]);

typedef struct {
    char text[RF_ID_BYTES];
} rf_shown;

/* With ? for each control character, so that a message stays on its line. */
rf_shown rf_shown_id(const char *id);

#endif
