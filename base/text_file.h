/* The text files that users bring. */
#ifndef RF_BASE_TEXT_FILE_H
#define RF_BASE_TEXT_FILE_H

#include "base/file.h"

/* As rf_read_file, but *text is UTF-8, with its line ends as they were and no byte-order mark at its start. `encoding`
 * is one of iconv's names. NULL means UTF-8. Refuses archives, PDFs and the like. Unless UTF-8 is named, it also
 * refuses a zero byte, which would let UTF-16 or binary data pass for text. */
rf_status rf_read_text(const char *path, const char *encoding, char **text, size_t *bytes);

#endif
