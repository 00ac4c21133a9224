#include "base/log.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

#include "base/sizes.h"

enum { LONGEST_LINE = RF_LOG_LINE_MIB << 20 };

typedef struct {
    char *text; /* [LONGEST_LINE], of which only the pages in use take memory */
    size_t bytes;
    off_t start; /* in the file */
    bool ended;  /* by a line end, and not by the file's */
} log_line;

static rf_status cannot_write(const rf_log *log) {
    return rf_fail("cannot write %s: %s.", log->path.text, strerror(errno));
}

rf_status rf_log_refuse_line(rf_log *log, const char *fault) {
    log->foreign = true;
    return rf_refuse(
        "%s, line %d, is not %s of ringfill's (%s). Keep one to a line, in UTF-8, or give %s another file.",
        log->path.text, log->lines, log->format->noun, fault, log->format->flag);
}

static rf_status read_line(rf_log *log, log_line *line) {
    line->start = ftello(log->stream);
    log->lines++;
    line->bytes = 0;
    int byte = 0;
    while ((byte = getc_unlocked(log->stream)) != EOF && byte != '\n' && byte != '\r') {
        if (line->bytes == LONGEST_LINE)
            return rf_refuse("%s, line %d, is not %s of ringfill's: it is over %d MiB long. Give %s another file.",
                             log->path.text, log->lines, log->format->noun, RF_LOG_LINE_MIB, log->format->flag);
        line->text[line->bytes++] = (char)byte;
    }
    line->ended = byte != EOF;
    if (byte == '\r') {
        const int next = getc_unlocked(log->stream);
        if (next != '\n') ungetc(next, log->stream);
    }
    return ferror(log->stream) ? rf_fail("cannot read %s: %s.", log->path.text, strerror(errno)) : RF_OK;
}

/* Whether it is the start of one of our lines and nothing more, as a job that was killed may have left. */
static bool is_torn(const rf_log *log, const char *text, size_t bytes, const json_error_t *error) {
    enum { CUT_CHARACTER = 3 }; /* bytes, before which the parser stops */
    char opening[64];
    const int length = snprintf(opening, sizeof opening, "{\"%s\": ", log->format->first_key);
    return memcmp(text, opening, (size_t)rf_min((int64_t)bytes, length)) == 0 &&
           json_error_code(error) != json_error_end_of_input_expected &&
           (size_t)error->position + CUT_CHARACTER >= bytes;
}

static rf_status take_line(rf_log *log, const log_line *line, rf_take_object *take, void *context) {
    const size_t mark = rf_byte_order_mark(line->text, line->bytes);
    const char *text = line->text + mark;
    size_t bytes = line->bytes - mark;
    /* A host that crashed may have left zero bytes in place of the last lines. */
    while (bytes > 0 && (!text[bytes - 1] || isspace((unsigned char)text[bytes - 1]))) bytes--;
    if (bytes == 0) return RF_OK;

    json_error_t error;
    json_t *object = json_loadb(text, bytes, JSON_ALLOW_NUL, &error);
    if (!object && !line->ended && is_torn(log, text, bytes, &error))
        return ftruncate(fileno(log->stream), line->start) == 0 ? RF_OK : cannot_write(log);
    if (!json_is_object(object)) {
        const rf_status status = rf_log_refuse_line(log, object ? "it is an array" : error.text);
        json_decref(object);
        return status;
    }
    const rf_status status = take(context, log->lines, object);
    json_decref(object);
    if (status == RF_BAD_INPUT && !log->foreign)
        rf_set_error("%s, line %d: %s", log->path.text, log->lines, rf_last_error());
    return status;
}

static rf_status open_file(rf_log *log, const rf_log_format *format, const char *path) {
    *log = (rf_log){.format = format};
    RF_TRY(rf_path_format(&log->path, "%s", path));
    RF_TRY(rf_check_output(path));
    log->stream = fopen(path, "a+be");
    if (!log->stream) return rf_refuse("cannot write %s: %s.", path, strerror(errno));
    const struct flock whole = {.l_type = F_WRLCK, .l_whence = SEEK_SET};
    if (fcntl(fileno(log->stream), F_OFD_SETLK, &whole) != 0 && (errno == EAGAIN || errno == EACCES))
        return rf_refuse("another job is writing to %s. Wait for it, or name another file.", path);
    return RF_OK;
}

rf_status rf_log_open(rf_log *log, const rf_log_format *format, const char *path, rf_take_object *take, void *context) {
    RF_TRY(open_file(log, format, path));
    rf_sync_folder_of(path);
    log_line line = {.text = malloc(LONGEST_LINE), .ended = true};
    rf_status status = line.text ? RF_OK : rf_fail("out of host memory while reading %s.", path);
    while (status == RF_OK && line.ended) {
        status = read_line(log, &line);
        if (status == RF_OK) status = take_line(log, &line, take, context);
    }
    free(line.text);
    return status;
}

rf_status rf_log_add(rf_log *log, json_t *line) {
    const rf_log_format *format = log->format;
    char *text =
        json_dumps(line, (format->ascii ? JSON_ENSURE_ASCII : 0) | JSON_REAL_PRECISION(format->exact ? 17 : 10));
    json_decref(line);
    if (!text) return rf_fail("cannot write %s: %s could not be put as JSON.", log->path.text, format->noun);

    const size_t bytes = strlen(text);
    text[bytes] = '\n';
    const rf_status status =
        bytes <= LONGEST_LINE
            ? rf_append_lines(fileno(log->stream), log->path.text, text, bytes + 1)
            : rf_fail("cannot write %s: %s is over %d MiB long.", log->path.text, format->noun, RF_LOG_LINE_MIB);
    free(text);
    return status;
}

rf_status rf_log_sync(rf_log *log) { return fdatasync(fileno(log->stream)) == 0 ? RF_OK : cannot_write(log); }

void rf_log_remove(rf_log *log) {
    if (log->stream) unlink(log->path.text);
    rf_log_close(log);
}

void rf_log_close(rf_log *log) {
    if (log->stream) fclose(log->stream);
    log->stream = NULL;
}
