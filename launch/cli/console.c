#include "launch/cli/console.h"

#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"

enum { BAR_WIDTH = 30, SECONDS_BETWEEN_LINES = 15 };

static atomic_bool bar_showing;

static int output_error;

/* stdio keeps that a write failed, but not why. */
static ssize_t write_output(void *cookie, const char *data, size_t bytes) {
    (void)cookie;
    size_t done = 0;
    while (done < bytes && !output_error) {
        const ssize_t written = TEMP_FAILURE_RETRY(write(STDOUT_FILENO, data + done, bytes - done));
        if (written < 0)
            output_error = errno;
        else
            done += (size_t)written;
    }
    return (ssize_t)done;
}

void rf_console_open(void) {
    /* Otherwise the first file that is opened would take a closed one's number, and get what is printed. */
    for (int descriptor = STDIN_FILENO; descriptor <= STDERR_FILENO; descriptor++)
        if (fcntl(descriptor, F_GETFD) < 0) open("/dev/null", descriptor == STDIN_FILENO ? O_WRONLY : O_RDONLY);

    stdout = fopencookie(NULL, "w", (cookie_io_functions_t){.write = write_output});
    if (isatty(STDOUT_FILENO)) setlinebuf(stdout);
}

int rf_console_flush(void) {
    fflush(stdout);
    const int copy = dup(STDOUT_FILENO); /* NFS reports a full disk only at a close */
    if (copy >= 0 && close(copy) != 0 && !output_error) output_error = errno;
    return output_error;
}

static void clear_bar(void) {
    if (atomic_exchange(&bar_showing, false)) fputs("\r\033[K", stderr);
}

void rf_console_say(const char *message, void *user) {
    (void)user;
    clear_bar();
    char line[RF_MESSAGE_BYTES + 256]; /* a failure's message gains its rank and host */
    rf_one_line(message, line, sizeof line);
    fprintf(stderr, "ringfill: %s\n", line);
}

static rf_label duration(double seconds) {
    rf_label label;
    const int whole = (int)fmin(ceil(seconds), 1e8);
    snprintf(label.text, sizeof label.text, "%d:%02d", whole / 60, whole % 60);
    return label;
}

void rf_console_progress(const char *task, double done, void *user) {
    static double start, last_line, before = 1;
    (void)user;
    const double now = rf_now();
    if (done < before) start = last_line = now;
    before = done;
    if (done >= 1) clear_bar();
    if (done <= 0 || done >= 1) return;

    const rf_label left = duration((now - start) * (1 - done) / done);
    if (isatty(STDERR_FILENO)) {
        const int filled = (int)(done * BAR_WIDTH);
        fprintf(stderr, "\r%s [%.*s%*s] %3.0f%%, %s left\033[K", task, filled, "##############################",
                BAR_WIDTH - filled, "", 100 * done, left.text);
        bar_showing = true;
    } else if (now - last_line >= SECONDS_BETWEEN_LINES) {
        fprintf(stderr, "%s: %.0f%%, %s left\n", task, 100 * done, left.text);
        last_line = now;
    }
}

static void print_without(const char *text, bool (*hidden)(int32_t code)) {
    while (*text) {
        int32_t code = 0;
        const int length = rf_next_character(text, &code);
        if (hidden(code))
            putchar('?');
        else
            fwrite(text, 1, (size_t)length, stdout);
        text += length;
    }
}

void rf_console_name(const char *text) { print_without(text, rf_is_control); }

static bool gives_orders(int32_t code) {
    return rf_is_control(code) && code <= 0x9F && code != '\n' && code != '\r' && code != '\t';
}

void rf_console_answer(const char *piece, void *user) {
    (void)user;
    if (isatty(STDOUT_FILENO))
        print_without(piece, gives_orders);
    else
        fputs(piece, stdout);
    fflush(stdout);
}
