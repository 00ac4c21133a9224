/* What the program prints: results on standard output, messages and progress on standard error. */
#ifndef RF_LAUNCH_CLI_CONSOLE_H
#define RF_LAUNCH_CLI_CONSOLE_H

#include "base/text.h"

/* From here on, the first failure to write standard output is remembered, so no command need check what it prints. */
void rf_console_open(void);

/* Flushes standard output. Returns 0, or the errno of that failure. */
int rf_console_flush(void);

/* One line, after "ringfill: ", whatever names the message quotes. */
void rf_console_say(const char *message, void *user);

/* A bar with the time left on a terminal; elsewhere a line now and then. */
void rf_console_progress(const char *task, double done, void *user);

/* Prints a name that a user or a file gave, with ? for each control character. */
void rf_console_name(const char *text);

/* Prints a piece of an answer at once. A terminal gets ? for each character that would give it an order. */
void rf_console_answer(const char *piece, void *user);

#endif
