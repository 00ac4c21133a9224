/* The pre-tokenizer: cuts normalized text into words, spelled as the vocabulary spells them. */
#ifndef RF_MODEL_TOKENIZER_PRETOKENIZER_H
#define RF_MODEL_TOKENIZER_PRETOKENIZER_H

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "model/tokenizer/fields.h"

/* ---- Regular expressions that were written for Oniguruma, run by PCRE2 with the same result ---- */

/* `source` has a NUL after it. Refuses syntax to which the two engines might give different meanings. Release *pattern
 * with pcre2_code_free. */
rf_status rf_pattern_compile(rf_view source, pcre2_code **pattern);

/* Working memory for searches. Start from a zeroed one. */
typedef struct {
    pcre2_match_data *match;
    pcre2_match_context *limits;
} rf_matcher;

rf_status rf_matcher_open(rf_matcher *matcher);
void rf_matcher_close(rf_matcher *matcher);

/* Points *text at what to search in its place: itself, or a copy in `storage` with stand-ins (see unicode.h). */
rf_status rf_pattern_subject(rf_view *text, rf_chars *storage);

/* Finds the first match from `place` on, in valid UTF-8. If there is none, *from and *to are the subject's end. */
rf_status rf_pattern_find(const pcre2_code *pattern, rf_matcher *matcher, rf_view subject, size_t place, size_t *from,
                          size_t *to);

/* ---- Splitting ---- */

enum { RF_MOST_SPLITS = 16 };

typedef enum { RF_PREFIX_NEVER, RF_PREFIX_FIRST, RF_PREFIX_ALWAYS } rf_prefix;

/* Each step of tokenizer.json comes down to a few of these. */
typedef struct {
    enum {
        RF_SPLIT_AT_MATCHES,  /* each match of `pattern` is a piece, and so is each gap */
        RF_SPLIT_AT_DIGITS,   /* the same for each digit */
        RF_SPLIT_AT_NUMBERS,  /* the same for each run of digits */
        RF_SPLIT_MARK_SPACES, /* spaces become `mark`, and by `prefix` a piece that starts with none gets one */
        RF_SPLIT_AT_MARKS,    /* each `mark` starts a piece */
        RF_SPLIT_SPELL_BYTES  /* see rf_letter_of_byte */
    } kind;
    pcre2_code *pattern;
    rf_view mark;
    rf_prefix prefix;
} rf_split;

typedef struct {
    rf_split splits[RF_MOST_SPLITS];
    int count;
} rf_pretokenizer;

rf_status rf_pretokenizer_read(rf_pretokenizer *pretokenizer, const json_t *stage);
void rf_pretokenizer_free(rf_pretokenizer *pretokenizer);

/* Reads a Metaspace step, which decoders have too. */
rf_status rf_read_metaspace(const json_t *step, rf_view *mark, rf_prefix *prefix);

/* Where the words go, and the working memory on their way. */
typedef struct {
    const rf_pretokenizer *pretokenizer;
    rf_status (*take)(void *context, rf_view word);
    void *context;
    bool continues; /* the input follows a part encoded earlier, so its start gets no dummy prefix */
    rf_matcher matcher;
    rf_chars storage[RF_MOST_SPLITS];
} rf_splitter;

/* Set the first four fields and zero the rest. Close it even after a failure. */
rf_status rf_splitter_open(rf_splitter *splitter);
void rf_splitter_close(rf_splitter *splitter);

/* Hands each word to `take`. `first` says that nothing comes before this text in the input. */
rf_status rf_split_words(rf_splitter *splitter, rf_view text, bool first);

#endif
