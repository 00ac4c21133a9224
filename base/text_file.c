#include "base/text_file.h"

#include <errno.h>
#include <iconv.h>
#include <stdint.h>
#include <stdlib.h>
#include <strings.h>

#include "base/sizes.h"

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
