/* Expressions, by recursive descent from the loosest binding to the tightest. */
#include "model/tokenizer/jinja_machine.h"

typedef json_t *level(rf_jinja *j);

static json_t *unless(rf_jinja *j, bool idle, level *parse) {
    const bool was_idle = j->idle;
    j->idle |= idle;
    json_t *value = parse(j);
    j->idle = was_idle;
    return value;
}

static json_t *string(rf_jinja *j) {
    static const char escapes[] = "nrt\\'\"", meanings[] = "\n\r\t\\'\"";
    const rf_view text = j->next++->text;
    rf_chars chars = {0};
    if (j->idle) return NULL;
    if (RF_RESERVE(&chars, text.bytes) != RF_OK) return rf_jinja_keep(j, NULL);
    for (size_t i = 0; i < text.bytes; i++) {
        const char *escape = text.at[i] == '\\' ? strchr(escapes, text.at[i + 1]) : NULL;
        if (text.at[i] == '\\' && !escape) rf_jinja_refuse(j, "it uses the escape \\%c", text.at[i + 1]);
        if (escape) {
            chars.at[chars.count++] = meanings[escape - escapes];
            i++;
        } else {
            chars.at[chars.count++] = text.at[i];
        }
    }
    json_t *value = rf_jinja_keep(j, json_stringn(chars.at, chars.count));
    free(chars.at);
    return value;
}

static json_t *number(rf_jinja *j) {
    const rf_view text = j->next++->text;
    if (text.bytes > 9 || strspn(text.at, "0123456789") < text.bytes)
        return rf_jinja_refuse(j, "it uses the number %.*s", RF_SHOWN(text));
    return rf_jinja_keep(j, json_integer(strtol(text.at, NULL, 10)));
}

/* Adds the next value to a list, or under `key` to an object. */
static void add_item(rf_jinja *j, json_t *holder, const char *key) {
    json_t *value = rf_jinja_expression(j);
    if (j->idle) return;
    if (rf_jinja_is_namespace(value) || (key ? json_object_set(holder, key, value) : json_array_append(holder, value)))
        rf_jinja_refuse(j, "it has an item or an argument that is undefined, or that ringfill cannot pass on");
}

/* The values up to `closing`. Those given as name=value go to `named`, if there is one. */
static json_t *items(rf_jinja *j, const char *closing, json_t *named) {
    json_t *list = rf_jinja_keep(j, json_array());
    while (j->status == RF_OK && !rf_jinja_accept(j, closing)) {
        const char *name =
            j->next->kind == RF_JINJA_NAME && rf_jinja_token_is(j->next + 1, "=") ? rf_jinja_name(j) : NULL;
        if (name) rf_jinja_expect(j, "=");
        add_item(j, name ? named : list, name);
        if (!rf_jinja_token_is(j->next, closing)) rf_jinja_expect(j, ",");
    }
    return list;
}

static json_t *mapping(rf_jinja *j) {
    json_t *object = rf_jinja_keep(j, json_object());
    while (j->status == RF_OK && !rf_jinja_accept(j, "}")) {
        if (j->next->kind != RF_JINJA_STRING) return rf_jinja_refuse(j, "a key in it is not a plain string");
        const char *key = rf_string(string(j)).at;
        rf_jinja_expect(j, ":");
        add_item(j, object, key);
        if (!rf_jinja_token_is(j->next, "}")) rf_jinja_expect(j, ",");
    }
    return object;
}

static json_t *atom(rf_jinja *j) {
    if (j->next->kind == RF_JINJA_STRING) return string(j);
    if (j->next->kind == RF_JINJA_NUMBER) return number(j);
    if (rf_jinja_accept(j, "[")) return items(j, "]", NULL);
    if (rf_jinja_accept(j, "{")) return mapping(j);
    if (rf_jinja_accept(j, "true") || rf_jinja_accept(j, "True")) return json_true();
    if (rf_jinja_accept(j, "false") || rf_jinja_accept(j, "False")) return json_false();
    if (rf_jinja_accept(j, "none") || rf_jinja_accept(j, "None")) return json_null();
    if (rf_jinja_accept(j, "(")) {
        json_t *value = rf_jinja_expression(j);
        rf_jinja_expect(j, ")");
        return value;
    }
    const char *name = rf_jinja_name(j);
    if (!rf_jinja_accept(j, "(")) return json_object_get(j->variables, name);
    json_t *named = rf_jinja_keep(j, json_object());
    const json_t *arguments = items(j, ")", named);
    return rf_jinja_call(j, name, arguments, named);
}

static json_t *subscript(rf_jinja *j, json_t *value) {
    json_t *bounds[3] = {json_null(), json_null(), json_null()};
    int colons = 0;
    do {
        if (!rf_jinja_token_is(j->next, ":") && !rf_jinja_token_is(j->next, "]"))
            bounds[colons] = rf_jinja_expression(j);
    } while (colons < 2 && rf_jinja_accept(j, ":") && ++colons);
    rf_jinja_expect(j, "]");
    return colons > 0 ? rf_jinja_slice(j, value, bounds) : rf_jinja_item(j, value, bounds[0]);
}

static json_t *postfix(rf_jinja *j) {
    for (json_t *value = atom(j);;) {
        if (rf_jinja_accept(j, "[")) {
            value = subscript(j, value);
        } else if (rf_jinja_accept(j, ".")) {
            const char *name = rf_jinja_name(j);
            value = rf_jinja_accept(j, "(") ? rf_jinja_method(j, name, value, items(j, ")", NULL))
                                            : rf_jinja_item(j, value, rf_jinja_keep(j, json_string(name)));
        } else {
            return value;
        }
    }
}

static json_t *filtered(rf_jinja *j) {
    const bool minus = rf_jinja_accept(j, "-");
    json_t *value = postfix(j);
    if (minus) value = rf_jinja_operate(j, "-", rf_jinja_keep(j, json_integer(0)), value);
    for (;;) {
        if (rf_jinja_accept(j, "|")) {
            const char *name = rf_jinja_name(j);
            value = rf_jinja_filter(j, name, value, rf_jinja_accept(j, "(") ? items(j, ")", NULL) : NULL);
        } else if (rf_jinja_accept(j, "is")) {
            const bool negated = rf_jinja_accept(j, "not");
            value = json_boolean(rf_jinja_true(rf_jinja_test(j, rf_jinja_name(j), value)) != negated);
        } else {
            return value;
        }
    }
}

/* Operands joined, from the left, by any of some signs. */
static json_t *chain(rf_jinja *j, level *operand, const char *const *signs) {
    json_t *value = operand(j);
    for (int i = 0; signs[i]; i++)
        if (rf_jinja_accept(j, signs[i])) {
            value = rf_jinja_operate(j, signs[i], value, operand(j));
            i = -1;
        }
    return value;
}

static json_t *product(rf_jinja *j) { return chain(j, filtered, (const char *[]){"%", NULL}); }
static json_t *joined(rf_jinja *j) { return chain(j, product, (const char *[]){"~", NULL}); }
static json_t *sum(rf_jinja *j) { return chain(j, joined, (const char *[]){"+", "-", NULL}); }

static json_t *comparison(rf_jinja *j) {
    static const char *const signs[] = {"==", "!=", "<", "<=", ">", ">=", "in"};
    json_t *value = sum(j);
    const bool negated = rf_jinja_token_is(j->next, "not") && rf_jinja_token_is(j->next + 1, "in");
    j->next += negated;
    for (size_t i = 0; i < RF_COUNT(signs); i++)
        if (rf_jinja_accept(j, signs[i]))
            return json_boolean(rf_jinja_true(rf_jinja_operate(j, signs[i], value, sum(j))) != negated);
    return value;
}

static json_t *negation(rf_jinja *j) {
    int nots = 0;
    while (rf_jinja_accept(j, "not")) nots++;
    json_t *value = comparison(j);
    return nots == 0 ? value : json_boolean(rf_jinja_true(value) == (nots % 2 == 0));
}

/* The first operand whose truth is `decisive`, or else the last. */
static json_t *logic(rf_jinja *j, level *operand, const char *word, bool decisive) {
    json_t *value = operand(j);
    while (rf_jinja_accept(j, word)) {
        const bool decided = rf_jinja_true(value) == decisive;
        json_t *next = unless(j, decided, operand);
        if (!decided) value = next;
    }
    return value;
}

static json_t *both(rf_jinja *j) { return logic(j, negation, "and", false); }
static json_t *either(rf_jinja *j) { return logic(j, both, "or", true); }

/* In `a if condition else b`, a comes before what decides on it, so it is passed over first. */
static json_t *choice(rf_jinja *j) {
    const rf_jinja_token *start = j->next;
    json_t *value = NULL;
    bool first = true;
    unless(j, true, either);
    if (rf_jinja_accept(j, "if")) {
        first = rf_jinja_true(either(j));
        if (rf_jinja_accept(j, "else"))
            value = unless(j, first, rf_jinja_expression);
        else if (rf_jinja_token_is(j->next, "}}")) /* the one undefined value that is meant to be printed */
            value = rf_jinja_keep(j, json_string(""));
    }
    if (!first || j->idle || j->status != RF_OK) return value;
    const rf_jinja_token *end = j->next;
    j->next = start;
    value = either(j);
    if (j->status == RF_OK) j->next = end;
    return value;
}

json_t *rf_jinja_expression(rf_jinja *j) {
    json_t *value = rf_jinja_enter(j) ? choice(j) : NULL;
    j->depth--;
    return value;
}
