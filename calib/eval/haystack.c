/* A prompt is put together from ids, so that its length is exact and the haystack is tokenized once. */
#include "calib/eval/haystack.h"

#include <stdio.h>

#include "base/random.h"
#include "base/text.h"

const char *const rf_needle_names[] = {"single-key", "multi-key", "multi-value", NULL};

static const struct {
    const char *opening, *question, *answer; /* the key comes between the halves of the last two */
    const char *answer_end;
} wordings[] = {
    {"A secret number is hidden in the text below. Remember it, because you will be asked for it.",
     "What is the secret number for", "The secret number for", "is"},
    {"Secret numbers are hidden in the text below. Remember them, because you will be asked for them.",
     "What are all the secret numbers for", "The secret numbers for", "are:"},
};

static const char *const colours[RF_MOST_NEEDLES] = {"amber",  "black", "blue",   "bronze", "copper", "crimson",
                                                     "golden", "green", "indigo", "ivory",  "olive",  "pink",
                                                     "purple", "red",   "silver", "yellow"};
static const char *const animals[RF_MOST_NEEDLES] = {"badger", "camel",  "dolphin", "eagle", "falcon", "giraffe",
                                                     "heron",  "lizard", "monkey",  "otter", "panda",  "rabbit",
                                                     "salmon", "tiger",  "turtle",  "zebra"};

/* The farthest that a needle moves to find the end of a sentence, in tokens. */
enum { REACH = 48 };

typedef struct {
    uint64_t seed, drawn;
} generator;

static int64_t draw(generator *d, int64_t choices) {
    const uint64_t bits = rf_random_bits(d->seed, d->drawn);
    d->drawn++;
    return (int64_t)(bits % (uint64_t)choices);
}

#define PICK(d, words) (words)[draw(d, RF_COUNT(words))]

typedef struct {
    rf_ids ids;
    double depth; /* from 0 to 1 */
} needle;

typedef struct {
    const rf_haystack *haystack;
    generator random;
    rf_label key; /* that is asked for */
    int count;
    needle needles[RF_MOST_NEEDLES];
    rf_ids ending;
} draft;

static rf_status append(rf_ids *ids, const int32_t *more, size_t count) {
    RF_TRY(RF_RESERVE(ids, count));
    if (count > 0) memcpy(ids->at + ids->count, more, count * sizeof *more);
    ids->count += count;
    return RF_OK;
}

static rf_status encode(const rf_haystack *haystack, const char *text, rf_text_place place, rf_ids *ids) {
    rf_encoding part;
    RF_TRY(rf_tokenizer_encode_part(haystack->tokenizer, "a needle", text, strlen(text), place, &part));
    const rf_status status = append(ids, part.ids, (size_t)part.count);
    free(part.ids);
    return status;
}

/* No two keys share a word, and no two values their first two digits. */
static rf_status write_needles(draft *d, rf_needle_case wanted, rf_needle_prompt *prompt) {
    const int64_t colour = draw(&d->random, RF_MOST_NEEDLES), animal = draw(&d->random, RF_MOST_NEEDLES);
    const int64_t lead = draw(&d->random, 90);
    for (int i = 0; i < d->count; i++) {
        const int other = wanted.kind == RF_MULTI_KEY ? i : 0;
        rf_label key;
        char value[sizeof prompt->values[0]], text[128];
        snprintf(key.text, sizeof key.text, "%s-%s", colours[(colour + 3L * other) % RF_MOST_NEEDLES],
                 animals[(animal + 5L * other) % RF_MOST_NEEDLES]);
        snprintf(value, sizeof value, "%02u%05u", (unsigned)(lead + 37L * i) % 90 + 10,
                 (unsigned)draw(&d->random, 100000) % 100000);
        if (other == 0) memcpy(prompt->values[prompt->value_count++], value, sizeof value);
        if (other == 0) d->key = key;
        snprintf(text, sizeof text, " %s secret number for %s is %s.", wanted.kind == RF_MULTI_VALUE ? "One" : "The",
                 key.text, value);
        d->needles[i].depth = (double)(i == 0 ? 10L * wanted.depth : draw(&d->random, 1001)) / 1000;
        RF_TRY(encode(d->haystack, text, (rf_text_place){0}, &d->needles[i].ids));
    }
    return RF_OK;
}

/* Decoding is dense, so a prompt that ends a token before the number lets any method find it. This adds the space,
 * where that is a token of its own, and the prefill itself must then give the first digits. */
static rf_status lead_up_to(const rf_haystack *haystack, const char *value, rf_ids *ending) {
    rf_label text;
    rf_ids space = {0}, spaced = {0};
    snprintf(text.text, sizeof text.text, " %s", value);
    rf_status status = encode(haystack, " ", (rf_text_place){0}, &space);
    if (status == RF_OK) status = encode(haystack, text.text, (rf_text_place){0}, &spaced);
    if (status == RF_OK && space.count == 1 && spaced.count > 1 && spaced.at[0] == space.at[0])
        status = append(ending, space.at, 1);
    free(space.at);
    free(spaced.at);
    return status;
}

static rf_status write_frame(draft *d, bool plural, rf_ids *opening) {
    const bool chat = d->haystack->chat;
    char question[128], answer[128];
    snprintf(question, sizeof question, "\n\n%s %s?", wordings[plural].question, d->key.text);
    snprintf(answer, sizeof answer, "%s%s %s %s", chat ? "" : " ", wordings[plural].answer, d->key.text,
             wordings[plural].answer_end);
    RF_TRY(encode(d->haystack, wordings[plural].opening, (rf_text_place){.opens = true, .chat = chat}, opening));
    RF_TRY(encode(d->haystack, "\n\n", (rf_text_place){0}, opening)); /* apart, or a template would trim it */
    RF_TRY(encode(d->haystack, question, (rf_text_place){.closes = chat, .chat = chat}, &d->ending));
    return encode(d->haystack, answer, (rf_text_place){0}, &d->ending);
}

static bool ends_sentence(const rf_haystack *haystack, int64_t place) {
    char *text = NULL;
    size_t bytes = 0;
    if (rf_tokenizer_decode(haystack->tokenizer, &haystack->ids[place % haystack->count], 1, &text, &bytes) != RF_OK)
        return false;
    const bool ends = strpbrk(text, ".!?") || strstr(text, "\u3002");
    free(text);
    return ends;
}

/* The start of the sentence that holds a place, unless that is out of reach or before `least`. */
static int64_t sentence_start(const rf_haystack *haystack, int64_t least, int64_t place) {
    for (int64_t start = place; start > rf_max(least, place - REACH); start--)
        if (ends_sentence(haystack, start - 1)) return start;
    return place - REACH <= least ? least : place;
}

static rf_status add_hay(const rf_haystack *haystack, int64_t from, int64_t to, rf_ids *ids) {
    for (int64_t place = from; place < to; place++) RF_TRY(RF_PUSH(ids, haystack->ids[place % haystack->count]));
    return RF_OK;
}

static int by_depth(const void *left, const void *right) {
    const needle *a = left, *b = right;
    if (a->depth != b->depth) return a->depth < b->depth ? -1 : 1;
    return memcmp(a->ids.at, b->ids.at, (size_t)rf_min((int64_t)a->ids.count, (int64_t)b->ids.count) * sizeof(int32_t));
}

static rf_status make(draft *d, rf_needle_case wanted, rf_needle_prompt *prompt) {
    const rf_haystack *haystack = d->haystack;
    RF_TRY(write_needles(d, wanted, prompt));
    RF_TRY(write_frame(d, wanted.kind == RF_MULTI_VALUE, &prompt->ids));
    if (!wanted.as_ruler) RF_TRY(lead_up_to(haystack, prompt->values[0], &d->ending));
    int64_t hay = wanted.tokens - (int64_t)(prompt->ids.count + d->ending.count);
    for (int i = 0; i < d->count; i++) hay -= (int64_t)d->needles[i].ids.count;
    if (hay < 0)
        return rf_refuse("a %s prompt of %d tokens is too short: the needles and the question take %s.",
                         rf_needle_names[wanted.kind], wanted.tokens, rf_grouped(wanted.tokens - hay).text);

    const int64_t start = sentence_start(haystack, 0, draw(&d->random, rf_max(haystack->count - hay, 0) + 1));
    int64_t reached = start;
    qsort(d->needles, (size_t)d->count, sizeof *d->needles, by_depth);
    for (const needle *n = d->needles; n < d->needles + d->count; n++) {
        const int64_t place = sentence_start(haystack, reached, start + (int64_t)(n->depth * (double)hay));
        RF_TRY(add_hay(haystack, reached, place, &prompt->ids));
        RF_TRY(append(&prompt->ids, n->ids.at, n->ids.count));
        reached = place;
    }
    RF_TRY(add_hay(haystack, reached, start + hay, &prompt->ids));
    return append(&prompt->ids, d->ending.at, d->ending.count);
}

rf_status rf_needle_make(const rf_haystack *haystack, rf_needle_case wanted, rf_needle_prompt *prompt) {
    draft d = {
        .haystack = haystack, .random = {wanted.seed}, .count = wanted.kind == RF_SINGLE_KEY ? 1 : wanted.needles};
    const int facets[] = {wanted.kind, wanted.tokens, wanted.depth, wanted.sample};
    for (size_t i = 0; i < RF_COUNT(facets); i++) d.random.seed = rf_random_bits(d.random.seed, (uint64_t)facets[i]);
    *prompt = (rf_needle_prompt){0};
    const rf_status status = make(&d, wanted, prompt);
    for (int i = 0; i < d.count; i++) free(d.needles[i].ids.at);
    free(d.ending.at);
    return status;
}

double rf_needle_score(const rf_needle_prompt *prompt, const char *answer) {
    int found = 0;
    for (int i = 0; i < prompt->value_count; i++) found += strstr(answer, prompt->values[i]) != NULL;
    return (double)found / prompt->value_count;
}

/* Some tokenizers spend a token on each digit, and a chat model may put the values in a list. */
int rf_needle_answer_tokens(rf_needle_kind kind, int needles) { return 16 * (kind == RF_MULTI_VALUE ? needles : 1); }

rf_status rf_needle_filler(uint64_t seed, rf_chars *text) {
    static const char *const times[] = {"At dawn",       "By noon",    "After the rain", "Late in autumn",
                                        "On market day", "Every week", "Before supper",  "In the spring"};
    static const char *const people[] = {"the baker",  "a ferryman",   "the old clerk",  "our neighbour", "a student",
                                         "the miller", "the gardener", "a tired porter", "the teacher",   "a weaver"};
    static const char *const deeds[] = {"carried", "mended",  "painted", "borrowed", "cleaned",
                                        "sold",    "counted", "stacked", "found",    "forgot"};
    static const char *const things[] = {"the baskets", "some chairs",    "the ladders", "a few lamps", "the ropes",
                                         "the barrels", "some old boots", "the maps",    "the blankets"};
    static const char *const places[] = {"near the bridge", "behind the school", "in the yard",   "by the harbour",
                                         "under the oaks",  "beside the well",   "at the station"};
    enum { SENTENCES = 12000 };
    generator d = {seed, 0};
    for (int sentence = 0; sentence < SENTENCES; sentence++) {
        const char *parts[5];
        parts[0] = PICK(&d, times);
        parts[1] = PICK(&d, people);
        parts[2] = PICK(&d, deeds);
        parts[3] = PICK(&d, things);
        parts[4] = PICK(&d, places);
        for (size_t i = 0; i < RF_COUNT(parts); i++) {
            RF_TRY(RF_PUSH(text, ' '));
            RF_TRY(rf_chars_append(text, rf_view_of(parts[i])));
        }
        RF_TRY(RF_PUSH(text, '.'));
    }
    return RF_PUSH(text, '\0');
}
