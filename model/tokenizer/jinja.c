/* Statements, and the machine's state. */
#include <stdarg.h>
#include <stdio.h>

#include "model/tokenizer/jinja_machine.h"

enum { MOST_DEPTH = 64, MOST_STEPS = 20000, MOST_WORK = 1 << 24, MOST_OUTPUT = 1 << 20 };

static json_t *stop(rf_jinja *j, rf_status status) {
    j->status = status;
    j->next = j->end;
    return NULL;
}

json_t *rf_jinja_refuse(rf_jinja *j, const char *format, ...) {
    if (j->status != RF_OK) return NULL;
    char cause[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    return stop(j, rf_refuse("%s", cause));
}

bool rf_jinja_spend(rf_jinja *j, const json_t *value) {
    j->work += 32 + json_string_length(value) + 8 * json_array_size(value) + 64 * json_object_size(value);
    if (j->work > MOST_WORK) rf_jinja_refuse(j, "it runs too long");
    return j->status == RF_OK;
}

json_t *rf_jinja_keep(rf_jinja *j, json_t *value) {
    rf_jinja_spend(j, value);
    if (json_array_append_new(j->kept, value) == 0) return value;
    return j->status == RF_OK ? stop(j, rf_fail("out of host memory")) : NULL;
}

bool rf_jinja_enter(rf_jinja *j) {
    j->depth++;
    j->steps++;
    if (j->depth > MOST_DEPTH || j->steps > MOST_STEPS) rf_jinja_refuse(j, "it runs too deep or too long");
    return rf_jinja_spend(j, NULL);
}

static void refuse_token(rf_jinja *j) {
    if (j->next == j->end) rf_jinja_refuse(j, "a block has no end");
    rf_jinja_refuse(j, "it has '%.*s' where ringfill cannot follow", RF_SHOWN(j->next->text));
}

void rf_jinja_expect(rf_jinja *j, const char *word) {
    if (!rf_jinja_accept(j, word)) refuse_token(j);
}

const char *rf_jinja_name(rf_jinja *j) {
    if (j->next->kind != RF_JINJA_NAME) refuse_token(j);
    if (j->status != RF_OK) return "";
    const rf_view name = j->next++->text;
    return rf_string(rf_jinja_keep(j, json_stringn(name.at, name.bytes))).at;
}

static bool at_block(const rf_jinja *j, const char *word) {
    return rf_jinja_token_is(j->next, "{%") && rf_jinja_token_is(j->next + 1, word);
}

static bool accept_block(rf_jinja *j, const char *word) {
    return at_block(j, word) && rf_jinja_accept(j, "{%") && rf_jinja_accept(j, word);
}

static bool at_opening(const rf_jinja *j) { return at_block(j, "if") || at_block(j, "for") || at_block(j, "macro"); }
static bool at_closing(const rf_jinja *j) {
    return at_block(j, "endif") || at_block(j, "endfor") || at_block(j, "endmacro");
}
static bool at_body_end(const rf_jinja *j) { return at_closing(j) || at_block(j, "elif") || at_block(j, "else"); }

static void skip_body(rf_jinja *j) {
    for (int open = 0; j->next < j->end && (open > 0 || !at_body_end(j)); j->next++, j->work++)
        open += at_opening(j) - at_closing(j);
}

static void close_block(rf_jinja *j, const char *word) {
    rf_jinja_expect(j, "{%");
    rf_jinja_expect(j, word);
    rf_jinja_expect(j, "%}");
}

static void run_body(rf_jinja *j, rf_chars *out);

static void run_if(rf_jinja *j, rf_chars *out) {
    bool done = false;
    for (bool has_test = true; has_test || accept_block(j, "else"); has_test = accept_block(j, "elif")) {
        if (done || (has_test && !rf_jinja_true(rf_jinja_expression(j)))) {
            if (!done) rf_jinja_expect(j, "%}");
            skip_body(j);
            continue;
        }
        rf_jinja_expect(j, "%}");
        run_body(j, out);
        done = true;
    }
    close_block(j, "endif");
}

static json_t *loop_state(rf_jinja *j, const json_t *list, int i) {
    const int count = (int)json_array_size(list);
    return rf_jinja_keep(
        j,
        json_pack("{si si si si si sb sb si si sO* sO*}", "index0", i, "index", i + 1, "revindex0", count - i - 1,
                  "revindex", count - i, "length", count, "first", i == 0, "last", i == count - 1, "depth0", 0, "depth",
                  1, "previtem", json_array_get(list, (size_t)i - 1), "nextitem", json_array_get(list, (size_t)i + 1)));
}

/* What a pass of the loop sets is forgotten after it, unless it is set in a namespace. */
static void run_for(rf_jinja *j, rf_chars *out) {
    const char *name = rf_jinja_name(j);
    rf_jinja_expect(j, "in");
    const json_t *list = rf_jinja_expression(j);
    if (!json_is_array(list)) rf_jinja_refuse(j, "it loops over what is not a plain list");
    rf_jinja_expect(j, "%}");
    json_t *outer = j->variables;
    const rf_jinja_token *body = j->next;
    for (size_t i = 0; i < json_array_size(list) && j->status == RF_OK; i++) {
        j->next = body;
        j->variables = rf_jinja_keep(j, json_copy(outer));
        json_object_set(j->variables, name, json_array_get(list, i));
        json_object_set(j->variables, "loop", loop_state(j, list, (int)i));
        run_body(j, out);
    }
    j->variables = outer;
    skip_body(j);
    close_block(j, "endfor");
}

static void run_set(rf_jinja *j) {
    json_t *holder = j->variables;
    const char *name = rf_jinja_name(j);
    const bool in_namespace = rf_jinja_accept(j, ".");
    if (in_namespace) {
        holder = json_object_get(holder, name);
        name = rf_jinja_name(j);
    }
    rf_jinja_expect(j, "=");
    json_t *value = rf_jinja_expression(j);
    rf_jinja_expect(j, "%}");
    if (in_namespace && (!rf_jinja_is_namespace(holder) || rf_jinja_is_namespace(value)))
        rf_jinja_refuse(j, "it sets '%s' in a way that ringfill cannot follow", name);
    if (j->status != RF_OK) return;
    json_array_append(j->kept, json_object_get(holder, name));
    if (value)
        json_object_set(holder, name, value);
    else
        json_object_del(holder, name);
}

static void print(rf_jinja *j, rf_view text, rf_chars *out) {
    if (out->count > MOST_OUTPUT) rf_jinja_refuse(j, "it gives too much text");
    if (j->status == RF_OK && rf_chars_append(out, text) != RF_OK) stop(j, RF_FAILED);
}

static void run_statement(rf_jinja *j, rf_chars *out) {
    if (j->next->kind == RF_JINJA_TEXT) {
        print(j, j->next++->text, out);
    } else if (rf_jinja_accept(j, "{{")) {
        print(j, rf_string(rf_jinja_text(j, rf_jinja_expression(j))), out);
        rf_jinja_expect(j, "}}");
    } else if (accept_block(j, "if")) {
        run_if(j, out);
    } else if (accept_block(j, "for")) {
        run_for(j, out);
    } else if (accept_block(j, "set")) {
        run_set(j);
    } else if (accept_block(j, "macro")) { /* a call of it is refused */
        json_object_set(j->variables, rf_jinja_name(j), json_true());
        skip_body(j);
        close_block(j, "endmacro");
    } else {
        rf_jinja_expect(j, "{%");
        refuse_token(j);
    }
}

static void run_body(rf_jinja *j, rf_chars *out) {
    rf_jinja_enter(j);
    while (j->next < j->end && !at_body_end(j)) run_statement(j, out);
    j->depth--;
}

/* Jinja reads every line end as "\n", and drops the last. */
static rf_status unify_lines(rf_view source, rf_chars *text) {
    if (memchr(source.at, '\0', source.bytes)) return rf_refuse("it has a zero byte");
    RF_TRY(RF_RESERVE(text, source.bytes + 1));
    for (size_t i = 0; i < source.bytes; i++)
        if (source.at[i] != '\n' || i == 0 || source.at[i - 1] != '\r')
            text->at[text->count++] = (char)(source.at[i] == '\r' ? '\n' : source.at[i]);
    text->count -= text->count > 0 && text->at[text->count - 1] == '\n';
    text->at[text->count] = '\0';
    return RF_OK;
}

static rf_status run(const rf_jinja_tokens *tokens, json_t *variables, rf_chars *out) {
    static const char *const functions[] = {"namespace", "range", "raise_exception", "strftime_now"};
    for (size_t i = 0; i < RF_COUNT(functions); i++) json_object_set(variables, functions[i], json_true());
    rf_jinja j = {tokens->at, tokens->at + tokens->count - 1, variables, .kept = json_array()};
    run_body(&j, out);
    if (rf_jinja_accept(&j, "{%")) refuse_token(&j);
    json_decref(j.kept);
    return j.status;
}

rf_status rf_jinja_render(rf_view source, json_t *variables, rf_chars *out) {
    rf_chars text = {0};
    rf_jinja_tokens tokens = {0};
    rf_status status = unify_lines(source, &text);
    if (status == RF_OK) status = rf_jinja_lex(rf_chars_view(&text), &tokens);
    if (status == RF_OK) status = run(&tokens, variables, out);
    free(tokens.at);
    free(text.at);
    return status;
}
