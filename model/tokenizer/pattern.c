#include "model/tokenizer/pattern.h"

#include <ctype.h>
#include <strings.h>

#include "model/tokenizer/unicode.h"

/* A search may take so many steps, and so many more for each byte ahead of it. */
enum { FREE_STEPS = 1 << 20, STEPS_PER_BYTE = 64 };

/* Whether it starts with {n}, {n,} or {n,m}. Which other braces are repeats depends on the engine and its version. */
static bool is_count(const char *text) {
    const char *end = text + 1 + strspn(text + 1, "0123456789,");
    return isdigit((uint8_t)text[1]) && *end == '}';
}

/* Oniguruma folds one letter to several, such as ß to ss, and folds classes too. PCRE2 does neither. */
static bool folds_alike(const char *text, bool in_class) {
    static const char *const ligatures[] = {"ss", "st", "ff", "fi", "fl", "[^"};
    for (size_t i = 0; i < RF_COUNT(ligatures) && !in_class; i++)
        if (strncasecmp(text, ligatures[i], 2) == 0) return false;
    return !strchr("\\({", text[0]);
}

/* The length of the piece of syntax that starts the text, or 0 if the engines are not known to agree on it. */
static size_t shared_syntax(rf_view text, bool in_class) {
    static const char *const agreed[] = {"\\p{L}", "\\p{Lu}", "\\p{Ll}", "\\p{Lt}", "\\p{Lm}", "\\p{Lo}",
                                         "\\p{M}", "\\p{N}",  "\\s",     "\\S",     "\\r",     "\\n",
                                         "\\t",    "(?:",     "(?i:",    "(?=",     "(?!",     "[^"};
    static const char *const disputed[] = {"(?", "(*", "}+", "}?", "&&", "[]"};
    const char first = text.at[0];
    if (in_class ? first == '[' : rf_view_starts(text, rf_view_of("[^]")) || (first == '{' && !is_count(text.at)))
        return 0;
    for (size_t i = 0; i < RF_COUNT(agreed); i++)
        if (rf_view_starts(text, (rf_view){agreed[i], strlen(agreed[i])})) return strlen(agreed[i]);
    for (size_t i = 0; i < RF_COUNT(disputed); i++)
        if (rf_view_starts(text, (rf_view){disputed[i], 2})) return 0;
    if (first == '\\') return text.bytes > 1 && ispunct((uint8_t)text.at[1]) ? 2 : 0;
    return (uint8_t)first < 0x80 && (in_class || !strchr("^$.", first));
}

static rf_status check_syntax(rf_view source) {
    bool in_class = false, folded = false;
    for (rf_view rest = source; rest.bytes > 0;) {
        const size_t length = folded && !folds_alike(rest.at, in_class) ? 0 : shared_syntax(rest, in_class);
        if (length == 0)
            return rf_refuse(
                "the Split pattern has syntax that ringfill does not support, at '%.*s'. Tokenize the text "
                "elsewhere and pass its ids.",
                RF_SHOWN(rest));
        if (!in_class) folded = rf_view_starts(rest, rf_view_of("(?i:")) || (folded && rest.at[0] != ')');
        in_class = rest.at[0] == '[' || (in_class && rest.at[0] != ']');
        rest = rf_view_part(rest, length, rest.bytes);
    }
    return RF_OK;
}

static void describe(int error, char *words, size_t capacity) {
    pcre2_get_error_message(error, (PCRE2_UCHAR *)words, capacity);
}

rf_status rf_pattern_compile(rf_view source, pcre2_code **pattern) {
    RF_TRY(check_syntax(source));
    int error = 0;
    size_t place = 0;
    *pattern = pcre2_compile((PCRE2_SPTR)source.at, source.bytes, PCRE2_UTF | PCRE2_UCP, &error, &place, NULL);
    if (!*pattern) {
        char words[128];
        describe(error, words, sizeof words);
        return rf_refuse("the Split pattern '%.*s' is broken: %s.", RF_SHOWN(source), words);
    }
    uint32_t matches_empty = 0;
    pcre2_pattern_info(*pattern, PCRE2_INFO_MATCHEMPTY, &matches_empty);
    if (matches_empty)
        return rf_refuse("the Split pattern '%.*s' can match empty text, which is not supported.", RF_SHOWN(source));
    pcre2_jit_compile(*pattern, PCRE2_JIT_COMPLETE); /* where that is forbidden, PCRE2 interprets */
    return RF_OK;
}

rf_status rf_matcher_open(rf_matcher *matcher) {
    matcher->match = pcre2_match_data_create(1, NULL);
    matcher->limits = pcre2_match_context_create(NULL);
    if (!matcher->match || !matcher->limits) return rf_fail("out of host memory in the tokenizer.");
    return RF_OK;
}

void rf_matcher_close(rf_matcher *matcher) {
    pcre2_match_data_free(matcher->match);
    pcre2_match_context_free(matcher->limits);
}

rf_status rf_pattern_subject(rf_view *text, rf_chars *storage) {
    storage->count = 0;
    for (size_t place = 0; place < text->bytes; place++) {
        if ((uint8_t)text->at[place] < 0xc0) continue; /* ASCII, or the middle of a character */
        const int32_t character = rf_char_at(*text, place), stand_in = rf_stand_in(character);
        if (stand_in == character) continue;
        if (storage->count == 0) RF_TRY(rf_chars_append(storage, *text));
        utf8proc_encode_char(stand_in, (uint8_t *)storage->at + place);
    }
    if (storage->count > 0) *text = rf_chars_view(storage);
    return RF_OK;
}

rf_status rf_pattern_find(const pcre2_code *pattern, rf_matcher *matcher, rf_view subject, size_t place, size_t *from,
                          size_t *to) {
    const int64_t steps = FREE_STEPS + STEPS_PER_BYTE * (int64_t)(subject.bytes - place);
    pcre2_set_match_limit(matcher->limits, (uint32_t)rf_min(steps, UINT32_MAX));
    const int result = pcre2_match(pattern, (PCRE2_SPTR)subject.at, subject.bytes, place, PCRE2_NO_UTF_CHECK,
                                   matcher->match, matcher->limits);
    if (result < PCRE2_ERROR_NOMATCH) {
        char words[128];
        describe(result, words, sizeof words);
        return rf_refuse(
            "the tokenizer's Split pattern failed on this text: %s. Tokenize it elsewhere and pass its ids.", words);
    }
    const size_t *ends = pcre2_get_ovector_pointer(matcher->match);
    *from = result == PCRE2_ERROR_NOMATCH ? subject.bytes : ends[0];
    *to = result == PCRE2_ERROR_NOMATCH ? subject.bytes : ends[1];
    return RF_OK;
}
