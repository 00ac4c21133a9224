/* Paths, and reading. */
#include "base/file.h"

#include <errno.h>
#include <fcntl.h>
#include <iconv.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/sizes.h"
#include "base/text.h"

/* ---- Paths ---- */

rf_status rf_path_format(rf_path *path, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    const int length = vsnprintf(path->text, sizeof path->text, format, arguments);
    va_end(arguments);
    if (length < 0 || length >= PATH_MAX) return rf_refuse("the path %.60s... is too long.", path->text);
    return RF_OK;
}

static bool lead_to_one_inode(const char *a, const char *b) {
    struct stat first, second;
    return stat(a, &first) == 0 && stat(b, &second) == 0 && rf_same_inode(&first, &second);
}

const char *rf_split_path(const char *path, rf_path *folder) {
    const char *slash = strrchr(path, '/'), *name = slash ? slash + 1 : path;
    snprintf(folder->text, sizeof folder->text, "%.*s.", (int)(name - path), path);
    return name;
}

bool rf_same_file(const char *a, const char *b) {
    if (lead_to_one_inode(a, b)) return true;
    rf_path folder_a, folder_b;
    const char *name_a = rf_split_path(a, &folder_a), *name_b = rf_split_path(b, &folder_b);
    return rf_same(name_a, name_b) && lead_to_one_inode(folder_a.text, folder_b.text);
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

/* ---- Whole files ---- */

enum { LARGEST_FILE = 1 << 30 };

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

/* ---- The text files that users bring ---- */

#define MAGIC(bytes) bytes, sizeof(bytes) - 1

/* Files that users mistake for text. Some encoding would read any of them, so they are known by their first bytes. */
static const struct {
    size_t offset;
    const char *magic;
    size_t bytes;
    const char *kind, *cure;
} not_text[] = {
    {0, MAGIC("\x1f\x8b\x08"), "compressed with gzip", "Unpack it with gunzip, or pipe it in with zcat and -"},
    {0, MAGIC("\x28\xb5\x2f\xfd"), "compressed with zstd", "Unpack it with unzstd, or pipe it in with zstdcat and -"},
    {0,
     MAGIC("\xfd"
           "7zXZ\0"),
     "compressed with xz", "Unpack it with unxz, or pipe it in with xzcat and -"},
    {4, MAGIC("1AY&SY"), "compressed with bzip2", "Unpack it with bunzip2, or pipe it in with bzcat and -"},
    {0, MAGIC("PK\x03\x04"), "a ZIP archive, as .docx, .xlsx and .epub files are", "Unpack it, or export it as text"},
    {257, MAGIC("ustar\0"), "a tar archive", "Unpack it"},
    {257, MAGIC("ustar  \0"), "a tar archive", "Unpack it"},
    {0, MAGIC("%PDF-1."), "a PDF", "Take its text out, as with pdftotext"},
    {0, MAGIC("%PDF-2."), "a PDF", "Take its text out, as with pdftotext"},
    {0, MAGIC("\xd0\xcf\x11\xe0"), "a Word or Excel document", "Export it as text"},
    {0, MAGIC("\x89PNG"), "a PNG image", "Give a text file"},
    {0, MAGIC("\xff\xd8\xff"), "a JPEG image", "Give a text file"},
    {0, MAGIC("PAR1\x15"), "a Parquet table", "Export it as JSON Lines or text"},
    {0, MAGIC("\x93NUMPY"), "a NumPy array", "Save ids as text, as with json.dump(ids.tolist(), file)"},
    {4, MAGIC("\0\0\0\0{\""), "a safetensors file", "Give a text file; a KV cache goes to --kv-in"},
    {0, MAGIC("version https://git-lfs.github.com/spec/v1\noid "), "a Git LFS pointer", "Fetch it with git lfs pull"},
};

static rf_status check_kind(const char *path, const char *file, size_t bytes) {
    for (size_t i = 0; i < RF_COUNT(not_text); i++)
        if (bytes >= not_text[i].offset + not_text[i].bytes &&
            memcmp(file + not_text[i].offset, not_text[i].magic, not_text[i].bytes) == 0)
            return rf_refuse("%s is %s, and not text. %s.", rf_file_name(path), not_text[i].kind, not_text[i].cure);
    return RF_OK;
}

static int line_after(const char *text, size_t bytes) {
    int line = 1;
    for (size_t i = 0; i < bytes; i++) line += text[i] == '\n';
    return line;
}

/* Stops at the first bytes that spell no character, and leaves those in *from and *left. */
static rf_status convert(iconv_t converter, char **from, size_t *left, char **text, size_t *bytes) {
    enum { SLACK = 64 }; /* for a character that the converter holds back, and the NUL */
    for (size_t capacity = *left + SLACK;; capacity += capacity / 2) {
        char *grown = realloc(*text, capacity + SLACK);
        if (!grown) return rf_fail("out of host memory for a file's text.");
        *text = grown;
        char *to = grown + *bytes;
        size_t spare = capacity - *bytes;
        const bool full = iconv(converter, from, left, &to, &spare) == (size_t)-1 && errno == E2BIG;
        if (!full) iconv(converter, NULL, NULL, &to, &(size_t){SLACK - 1});
        *to = '\0';
        *bytes = (size_t)(to - grown);
        if (!full) return RF_OK;
    }
}

static rf_status decode(iconv_t converter, const char *path, const char *encoding, char **text, size_t *bytes) {
    char *file = NULL;
    size_t left = 0;
    RF_TRY(rf_read_file(path, &file, &left));
    char *from = file;
    rf_status status = check_kind(path, file, left);
    if (status == RF_OK) status = convert(converter, &from, &left, text, bytes);
    const uint8_t stray = (uint8_t)*from;
    free(file);
    RF_TRY(status);

    const bool keeps_zeros = encoding && (strcasecmp(encoding, "UTF-8") == 0 || strcasecmp(encoding, "UTF8") == 0);
    const size_t good = keeps_zeros ? *bytes : strlen(*text);
    if (left == 0 && good == *bytes) return RF_OK;
    return rf_refuse(
        "%s, line %d: it is not %s text, at the byte 0x%02X. If it is a compressed or binary file, give the text in "
        "it. If it is text, save it as UTF-8 or name its encoding with --encoding, such as windows-1252 or UTF-16.",
        rf_file_name(path), line_after(*text, good), encoding ? encoding : "UTF-8", good < *bytes ? 0 : stray);
}

rf_status rf_read_text(const char *path, const char *encoding, char **text, size_t *bytes) {
    *text = NULL;
    *bytes = 0;
    if (encoding && !encoding[0]) return rf_refuse("--encoding is empty. Give a name that `iconv --list` shows.");
    iconv_t converter = iconv_open("UTF-8", encoding ? encoding : "UTF-8");
    if ((intptr_t)converter == -1)
        return rf_refuse("--encoding takes a name that `iconv --list` shows, not '%s'.", encoding ? encoding : "UTF-8");
    const rf_status status = decode(converter, path, encoding, text, bytes);
    iconv_close(converter);
    if (status != RF_OK) {
        free(*text);
        *text = NULL;
        return status;
    }
    const size_t mark = rf_byte_order_mark(*text, *bytes);
    *bytes -= mark;
    if (mark) memmove(*text, *text + mark, *bytes + 1);
    return RF_OK;
}

/* ---- A checkpoint's files ---- */

#define LFS_POINTER "version https://git-lfs"

bool rf_has_entry(const char *path) {
    struct stat facts;
    return lstat(path, &facts) == 0 || errno == EACCES;
}

/* The Hugging Face cache is made of links, which a plain copy of a snapshot's folder breaks. */
static rf_status refuse_unopened(const char *path, int error) {
    rf_path target = {""};
    if (error == ENOENT && readlink(path, target.text, sizeof target.text - 1) > 0)
        return rf_refuse("%s is a link to %s, which is missing. Fetch it again, or copy the folder with cp -L.", path,
                         target.text);
    return rf_refuse("cannot read %s: %s.", path, strerror(error));
}

static rf_status check_content(const char *path, int descriptor, size_t *bytes) {
    struct stat facts;
    char start[sizeof LFS_POINTER] = "";
    if (fstat(descriptor, &facts) != 0 || !S_ISREG(facts.st_mode)) return rf_refuse("%s is not a regular file.", path);
    if (pread(descriptor, start, strlen(LFS_POINTER), 0) > 0 && strcmp(start, LFS_POINTER) == 0)
        return rf_refuse("%s is a Git LFS pointer, not the file itself. Fetch that with git lfs pull.", path);
    *bytes = (size_t)facts.st_size;
    return RF_OK;
}

rf_status rf_fetched_open(const char *path, int *descriptor, size_t *bytes) {
    *descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); /* a pipe with no writer would block */
    if (*descriptor < 0) return refuse_unopened(path, errno);
    const rf_status status = check_content(path, *descriptor, bytes);
    if (status != RF_OK) close(*descriptor);
    return status;
}

rf_status rf_fetched_read(const char *path, int most_mib, char **text, size_t *bytes) {
    int descriptor = -1;
    RF_TRY(rf_fetched_open(path, &descriptor, bytes));
    close(descriptor);
    if (*bytes > (size_t)most_mib << 20)
        return rf_refuse("%s holds %s, but the limit for such a file is %d MiB. Check that it is the right one.", path,
                         rf_byte_size(*bytes).text, most_mib);
    return rf_read_file(path, text, bytes);
}
