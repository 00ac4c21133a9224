/* What a model's chat template puts round the text of one user's turn. */
#ifndef RF_MODEL_TOKENIZER_CHAT_H
#define RF_MODEL_TOKENIZER_CHAT_H

#include "base/file.h"
#include "model/tokenizer/fields.h"

typedef struct {
    rf_path path; /* of the file that holds the template */
    rf_chars source;

    /* Set by rf_chat_render. */
    rf_chars rendering;       /* the next two lie in it */
    rf_view opening, closing; /* the closing ends with the generation prompt */
    bool trims;               /* the template drops the white space round the text */
} rf_chat;

/* `config` is the folder's tokenizer_config.json, or NULL. Free the chat after a failure too. */
rf_status rf_chat_load(rf_chat *chat, const char *folder, const json_t *config);
void rf_chat_free(rf_chat *chat);

/* kwargs: an object of further variables for the template, or NULL. */
rf_status rf_chat_render(rf_chat *chat, const json_t *config, const json_t *kwargs);

/* Whether the template has this word in it. */
bool rf_chat_names(const rf_chat *chat, const char *variable);

/* The marker that ends every turn in some family of templates, if the text holds one; else NULL. */
const char *rf_turn_end_in(rf_view text);

/* A space at the end of the opening, as in "[INST] ", belongs to the text's first word. */
static inline rf_view rf_bare_opening(const rf_chat *chat) {
    return rf_view_part(chat->opening, 0, chat->opening.bytes - rf_view_ends(chat->opening, rf_view_of(" ")));
}

#endif
