/* Paths, and reading. */
#include "base/file.h"

#include <errno.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { LARGEST_FILE = 1 << 30 };

rf_status rf_path_format(rf_path *path, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    const int length = vsnprintf(path->text, sizeof path->text, format, arguments);
    va_end(arguments);
    if (length < 0 || length >= PATH_MAX) return rf_refuse("the path %.60s... is too long.", path->text);
    return RF_OK;
}

static rf_status refuse_size(const char *path) {
    return rf_refuse("%s holds 1 GiB or more, which is past the limit for text. Split it, or give its start.", path);
}

static rf_status read_stream(FILE *stream, const char *path, char **text, size_t *bytes) {
    struct stat facts;
    if (fstat(fileno(stream), &facts) == 0 && S_ISREG(facts.st_mode) && facts.st_size >= LARGEST_FILE)
        return refuse_size(path);
    for (size_t capacity = 1 << 16;; capacity *= 2) {
        char *grown = realloc(*text, capacity + 1);
        if (!grown) return rf_fail("out of host memory while reading %s.", path);
        *text = grown;
        *bytes += fread(grown + *bytes, 1, capacity - *bytes, stream);
        grown[*bytes] = '\0';
        if (ferror(stream)) return rf_refuse("cannot read %s: %s.", path, strerror(errno));
        if (*bytes < capacity) return RF_OK;
        if (capacity >= LARGEST_FILE) return refuse_size(path);
    }
}

/* Enough of what came on standard input to know it again. */
static struct {
    size_t bytes;
    char start[4096];
} piped;

bool rf_came_on_stdin(const char *path) {
    struct stat facts;
    if (piped.bytes == 0 || stat(path, &facts) != 0 || (size_t)facts.st_size != piped.bytes) return false;
    FILE *stream = fopen(path, "rbe");
    if (!stream) return false;
    char start[sizeof piped.start];
    const size_t bytes = fread(start, 1, sizeof start, stream);
    fclose(stream);
    return bytes > 0 && memcmp(start, piped.start, bytes) == 0;
}

rf_status rf_read_file(const char *path, char **text, size_t *bytes) {
    *text = NULL;
    *bytes = 0;
    FILE *stream = strcmp(path, "-") == 0 ? stdin : fopen(path, "rb");
    if (!stream) return rf_refuse("cannot read %s: %s.", path, strerror(errno));
    const rf_status status = read_stream(stream, rf_file_name(path), text, bytes);
    if (stream != stdin) fclose(stream);
    if (stream == stdin && status == RF_OK) {
        piped.bytes = *bytes;
        memcpy(piped.start, *text, *bytes < sizeof piped.start ? *bytes : sizeof piped.start);
    }
    if (status != RF_OK) {
        free(*text);
        *text = NULL;
    }
    return status;
}

size_t rf_byte_order_mark(const char *text, size_t bytes) {
    return bytes >= 3 && memcmp(text, "\xef\xbb\xbf", 3) == 0 ? 3 : 0;
}

static bool same_inode(const char *a, const char *b) {
    struct stat first, second;
    return stat(a, &first) == 0 && stat(b, &second) == 0 && first.st_dev == second.st_dev &&
           first.st_ino == second.st_ino;
}

const char *rf_split_path(const char *path, rf_path *folder) {
    const char *slash = strrchr(path, '/'), *name = slash ? slash + 1 : path;
    snprintf(folder->text, sizeof folder->text, "%.*s.", (int)(name - path), path);
    return name;
}

bool rf_same_file(const char *a, const char *b) {
    rf_path first, second;
    return same_inode(a, b) ||
           (strcmp(rf_split_path(a, &first), rf_split_path(b, &second)) == 0 && same_inode(first.text, second.text));
}

rf_status rf_follow_links(const char *path, rf_path *target) {
    enum { MOST_LINKS = 40 }; /* Linux's limit */
    RF_TRY(rf_path_format(target, "%s", path));
    for (int links = 0; links <= MOST_LINKS; links++) {
        const rf_path link = *target;
        rf_path next = {""};
        if (readlink(link.text, next.text, sizeof next.text - 1) < 0) return RF_OK;
        const char *slash = strrchr(link.text, '/');
        const int folder = slash && next.text[0] != '/' ? (int)(slash + 1 - link.text) : 0;
        RF_TRY(rf_path_format(target, "%.*s%s", folder, link.text, next.text));
    }
    return rf_refuse("cannot write %s: %s.", path, strerror(ELOOP));
}

rf_status rf_make_folders(const char *path) {
    rf_path part;
    RF_TRY(rf_path_format(&part, "%s/", path));
    for (char *slash = strchr(part.text + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        struct stat existing;
        if (mkdir(part.text, 0777) != 0 &&
            (errno != EEXIST || stat(part.text, &existing) != 0 || !S_ISDIR(existing.st_mode)))
            return rf_refuse("cannot make the folder %s: %s.", part.text,
                             errno == EEXIST ? "a file has that name" : strerror(errno));
        *slash = '/';
    }
    return RF_OK;
}
