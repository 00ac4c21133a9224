/* The template is run once, on a message whose text is unknown. What comes before and after that text is the chat. */
#include "model/tokenizer/chat.h"

#include <ctype.h>

#include "base/file.h"
#include "model/tokenizer/jinja.h"
#include "model/tokenizer/tokenizer.h"
#include "model/tokenizer/unicode.h"

/* The margins are white space, so that a template which trims gives itself away. */
#define MARGIN "\v"

static const struct {
    const char *opening, *closing; /* how the one ends and the other starts, but for a space next to the text */
    const char *end;               /* of the assistant's turn too; NULL where the tokenizer's eos_token does that */
} families[] = {
    {"<|im_start|>user\n", "<|im_end|>\n<|im_start|>assistant\n", "<|im_end|>"},
    {"<|start_header_id|>user<|end_header_id|>\n\n", "<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n",
     "<|eot_id|>"},
    {"[INST]", "[/INST]", NULL},
};

const char *rf_turn_end_in(rf_view text) {
    for (size_t i = 0; i < RF_COUNT(families); i++)
        if (families[i].end && memmem(text.at, text.bytes, families[i].end, strlen(families[i].end)))
            return families[i].end;
    return NULL;
}

bool rf_holds_chat_turn(const char *text, size_t bytes) {
    for (size_t i = 0; i < RF_COUNT(families); i++) {
        const char *turn = memmem(text, bytes, families[i].opening, strlen(families[i].opening));
        if (turn && memmem(turn, bytes - (size_t)(turn - text), families[i].closing, strlen(families[i].closing)))
            return true;
    }
    return false;
}

static rf_status check_family(const rf_chat *chat) {
    const rf_view closing =
        rf_view_part(chat->closing, rf_view_starts(chat->closing, rf_view_of(" ")), chat->closing.bytes);
    for (size_t i = 0; i < RF_COUNT(families); i++)
        if (rf_view_ends(rf_bare_opening(chat), rf_view_of(families[i].opening)) &&
            rf_view_starts(closing, rf_view_of(families[i].closing)))
            return RF_OK;
    return rf_refuse("its turns are not those of ChatML, Llama 3 or Mistral");
}

static rf_status split(rf_chat *chat) {
    const rf_view all = rf_chars_view(&chat->rendering), margin = rf_view_of(MARGIN);
    const char *text = memchr(all.at, RF_UNKNOWN_TEXT[0], all.bytes);
    if (!text || text != memrchr(all.at, RF_UNKNOWN_TEXT[0], all.bytes))
        return rf_refuse("it does not give the user's text exactly once");
    const size_t place = (size_t)(text - all.at);
    chat->trims = !rf_view_ends(rf_view_part(all, 0, place), margin);
    if (chat->trims == rf_view_starts(rf_view_part(all, place + 1, all.bytes), margin))
        return rf_refuse("it trims only one end of the user's text");
    chat->opening = rf_view_part(all, 0, place - !chat->trims);
    chat->closing = rf_view_part(all, place + 1 + !chat->trims, all.bytes);
    return check_family(chat);
}

/* Gives `variables` the tokens that a config names, as strings or as objects. */
static void name_tokens(json_t *variables, const json_t *config) {
    static const char *const names[] = {"bos_token", "eos_token", "unk_token", "sep_token",
                                        "pad_token", "cls_token", "mask_token"};
    for (size_t i = 0; i < RF_COUNT(names); i++) {
        json_t *token = json_object_get(config, names[i]);
        if (json_is_object(token)) token = json_object_get(token, "content");
        if (json_is_string(token)) json_object_set(variables, names[i], token);
    }
}

/* Whether our Jinja gives the value the meaning that Python does. */
static bool is_plain(const json_t *value) {
    if (json_is_string(value)) return rf_json_word(value) && !strstr(json_string_value(value), RF_UNKNOWN_TEXT);
    bool plain = !json_is_real(value) && llabs(json_integer_value(value) / 2) < INT32_MAX / 2;
    for (size_t i = 0; i < json_array_size(value); i++) plain = plain && is_plain(json_array_get(value, i));
    const char *key = NULL;
    json_t *item = NULL;
    json_object_foreach((json_t *)value, key, item) { plain = plain && is_plain(item); }
    return plain;
}

static rf_status check_kwargs(const json_t *kwargs) {
    const char *name = NULL;
    json_t *value = NULL;
    json_object_foreach((json_t *)kwargs, name, value) {
        if (strcmp(name, "messages") == 0)
            return rf_refuse("a template's arguments cannot set \"messages\": the document and the question are that.");
        if (!is_plain(value))
            return rf_refuse(
                "a template's arguments cannot hold a fraction, a number of over 9 digits, U+0000 or U+0002. Apply "
                "the template with transformers, and give the ids.");
    }
    return RF_OK;
}

static rf_status render(rf_chat *chat, const json_t *config, const json_t *kwargs) {
    const rf_view source = rf_chars_view(&chat->source);
    if (source.bytes > RF_TEMPLATE_MIB << 20) return rf_refuse("it is longer than %d MiB", RF_TEMPLATE_MIB);
    if (rf_valid_bytes(source) < source.bytes) return rf_refuse("it is not UTF-8");
    json_t *variables = json_pack("{s[{ss ss}] sb sn sn}", "messages", "role", "user", "content",
                                  MARGIN RF_UNKNOWN_TEXT MARGIN, "add_generation_prompt", true, "tools", "documents");
    name_tokens(variables, config);
    if (kwargs) json_object_update_new(variables, json_deep_copy(kwargs));
    chat->rendering.count = 0;
    const rf_status status = rf_jinja_render(source, variables, &chat->rendering);
    json_decref(variables);
    RF_TRY(status);
    return split(chat);
}

rf_status rf_chat_render(rf_chat *chat, const json_t *config, const json_t *kwargs) {
    RF_TRY(check_kwargs(kwargs));
    const rf_status status = render(chat, config, kwargs);
    if (status != RF_OK)
        rf_set_error("--chat cannot follow the chat template in %s: %s. Apply it with transformers, and give the ids.",
                     chat->path.text, rf_last_error());
    return status;
}

static bool is_in_name(char c) { return isalnum((unsigned char)c) || c == '_'; }

bool rf_chat_names(const rf_chat *chat, const char *variable) {
    const rf_view source = rf_chars_view(&chat->source);
    for (size_t from = 0, to = 0; from < source.bytes; from = ++to) {
        while (to < source.bytes && is_in_name(source.at[to])) to++;
        if (to > from && rf_view_is(rf_view_part(source, from, to), variable)) return true;
    }
    return false;
}

/* A config holds one template, or a list of them with names. */
static rf_view template_in(const json_t *config) {
    const json_t *given = json_object_get(config, "chat_template");
    for (size_t i = 0; i < json_array_size(given); i++)
        if (rf_field_is(json_array_get(given, i), "name", "default"))
            return rf_string_field(json_array_get(given, i), "template");
    return rf_string(given);
}

static rf_status load_file(rf_chat *chat) {
    char *file = NULL;
    size_t bytes = 0;
    RF_TRY(rf_fetched_read(chat->path.text, RF_TEMPLATE_MIB, &file, &bytes));
    const size_t mark = rf_byte_order_mark(file, bytes);
    const rf_status status = rf_chars_append(&chat->source, (rf_view){file + mark, bytes - mark});
    free(file);
    return status;
}

rf_status rf_chat_load(rf_chat *chat, const char *folder, const json_t *config) {
    RF_TRY(rf_path_format(&chat->path, "%s/chat_template.jinja", folder));
    if (rf_has_entry(chat->path.text)) return load_file(chat);
    if (template_in(config).bytes == 0)
        return rf_refuse(
            "--chat needs a chat template, but %s has none in tokenizer_config.json or chat_template.jinja. Use the "
            "instruct model, or leave out --chat.",
            folder);
    RF_TRY(rf_path_format(&chat->path, "%s/tokenizer_config.json", folder));
    return rf_chars_append(&chat->source, template_in(config));
}

void rf_chat_free(rf_chat *chat) {
    free(chat->source.at);
    free(chat->rendering.at);
}
