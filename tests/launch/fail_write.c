/* fail_write N fail|kill SHARE COMMAND...
 *
 * Runs a command, and strikes at the N-th system call by which it or a child changes a file under the current folder:
 * the call fails as on a full disk, or the command is killed there. A write that adds to a file first gets SHARE of its
 * bytes through. A close counts where the file has writes that were not synced, since NFS reports them only then.
 * The last line of standard error is the number of such calls, and the status is the command's.
 *
 * It works by seccomp, since a preloaded library would not see the calls that stdio makes. */
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <signal.h>
#include <spawn.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

enum { BY_DESCRIPTOR = -1, UNAVAILABLE = 77, MOST_FILES = 64 };

static const struct {
    int number;
    int path; /* the argument that names the file */
} calls[] = {
    {SYS_write, BY_DESCRIPTOR},
    {SYS_writev, BY_DESCRIPTOR},
    {SYS_pwrite64, BY_DESCRIPTOR},
    {SYS_fsync, BY_DESCRIPTOR},
    {SYS_fdatasync, BY_DESCRIPTOR},
    {SYS_ftruncate, BY_DESCRIPTOR},
    {SYS_fallocate, BY_DESCRIPTOR},
    {SYS_close, BY_DESCRIPTOR},
    {SYS_renameat, 1},
    {SYS_renameat2, 1},
#ifdef SYS_rename
    {SYS_rename, 0},
#endif
};
enum { CALLS = sizeof calls / sizeof *calls };

static char folder[PATH_MAX];
static long target;
static bool kills;
static double share;
static atomic_long count;
static atomic_int listener = -1;
static pid_t command;

static size_t peek(const struct seccomp_notif *call, int argument, void *to, size_t bytes) {
    const struct iovec local = {to, bytes}, remote = {(void *)call->data.args[argument], bytes}; // NOLINT
    const ssize_t got = process_vm_readv((pid_t)call->pid, &local, 1, &remote, 1, 0);
    return got > 0 ? (size_t)got : 0;
}

static bool find_file(const struct seccomp_notif *call, char path[PATH_MAX]) {
    int kind = 0;
    while (calls[kind].number != call->data.nr) kind++;
    if (calls[kind].path != BY_DESCRIPTOR) {
        peek(call, calls[kind].path, path, PATH_MAX - 1);
        return path[0] != '/' || strncmp(path, folder, strlen(folder)) == 0;
    }
    char link[64];
    struct stat facts;
    snprintf(link, sizeof link, "/proc/%u/fd/%d", call->pid, (int)call->data.args[0]);
    return stat(link, &facts) == 0 && S_ISREG(facts.st_mode) && readlink(link, path, PATH_MAX - 1) > 0 &&
           strncmp(path, folder, strlen(folder)) == 0;
}

static long open_flags(const struct seccomp_notif *call) {
    char name[64], facts[256] = "";
    snprintf(name, sizeof name, "/proc/%u/fdinfo/%d", call->pid, (int)call->data.args[0]);
    const int file = open(name, O_RDONLY);
    const char *flags = read(file, facts, sizeof facts - 1) > 0 ? strstr(facts, "flags:") : NULL;
    close(file);
    return flags ? strtol(flags + strlen("flags:"), NULL, 8) : 0;
}

/* Whether the file has writes that no sync or close has reported on. */
static bool *unreported(const char *path) {
    static struct {
        char path[PATH_MAX];
        bool unreported;
    } files[MOST_FILES];
    int i = 0;
    while (files[i].path[0] && strcmp(files[i].path, path) != 0)
        if (++i == MOST_FILES) abort();
    snprintf(files[i].path, PATH_MAX, "%s", path);
    return &files[i].unreported;
}

static bool can_fail(const struct seccomp_notif *call, const char *path) {
    const int number = call->data.nr;
    if (number == SYS_close && (!*unreported(path) || (open_flags(call) & O_ACCMODE) == O_RDONLY)) return false;
    if (number == SYS_close || number == SYS_fsync || number == SYS_fdatasync) *unreported(path) = false;
    if (number == SYS_write || number == SYS_writev || number == SYS_pwrite64) *unreported(path) = true;
    return true;
}

/* Does the start of a write for the command, and returns its bytes. */
static size_t tear(const struct seccomp_notif *call, const char *path) {
    static char data[1 << 20];
    if (call->data.nr != SYS_write || !(open_flags(call) & O_APPEND)) return 0;
    const size_t wanted = (size_t)(share * (double)call->data.args[2]);
    const size_t bytes = peek(call, 1, data, wanted < sizeof data ? wanted : sizeof data);
    const int file = open(path, O_WRONLY | O_APPEND);
    if (write(file, data, bytes) != (ssize_t)bytes) abort();
    close(file);
    return bytes;
}

/* A write that is cut short succeeds, as on a real disk, and the next one fails. */
static void answer(const struct seccomp_notif *call, struct seccomp_notif_resp *reply) {
    static bool was_cut;
    char path[PATH_MAX] = "";
    if (!find_file(call, path) || !can_fail(call, path) || (++count != target && !was_cut)) return;
    const size_t bytes = was_cut ? 0 : tear(call, path);
    was_cut = bytes > 0;
    *reply = (struct seccomp_notif_resp){.id = call->id, .val = (long long)bytes, .error = was_cut ? 0 : -ENOSPC};
    if (kills) kill(command, SIGKILL);
}

static void *supervise(void *unused) {
    while (listener < 0) usleep(100);
    for (;;) {
        struct seccomp_notif call = {0};
        if (ioctl(listener, SECCOMP_IOCTL_NOTIF_RECV, &call) != 0) continue;
        struct seccomp_notif_resp reply = {.id = call.id, .flags = SECCOMP_USER_NOTIF_FLAG_CONTINUE};
        answer(&call, &reply);
        ioctl(listener, SECCOMP_IOCTL_NOTIF_SEND, &reply);
    }
    return unused;
}

/* For this thread and the processes that it starts. */
static int watch_calls(void) {
    struct sock_filter steps[CALLS + 3] = {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr))};
    for (int i = 0; i < CALLS; i++)
        steps[1 + i] = (struct sock_filter)BPF_JUMP(BPF_JMP | BPF_JEQ, (unsigned)calls[i].number, (__u8)(CALLS - i), 0);
    steps[CALLS + 1] = (struct sock_filter)BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW);
    steps[CALLS + 2] = (struct sock_filter)BPF_STMT(BPF_RET, SECCOMP_RET_USER_NOTIF);
    prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
    return (int)syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_NEW_LISTENER,
                        &(struct sock_fprog){CALLS + 3, steps});
}

int main(int argc, char **argv) {
    pthread_t supervisor;
    if (argc < 5 || !getcwd(folder, sizeof folder) || pthread_create(&supervisor, NULL, supervise, NULL) != 0) abort();
    target = strtol(argv[1], NULL, 10);
    kills = strcmp(argv[2], "kill") == 0;
    share = strtod(argv[3], NULL);
    listener = watch_calls();
    if (listener < 0) {
        perror("seccomp");
        return UNAVAILABLE;
    }
    int status = 0;
    if (posix_spawnp(&command, argv[4], NULL, NULL, argv + 4, environ) != 0 || waitpid(command, &status, 0) < 0)
        abort();
    fprintf(stderr, "\n%ld\n", (long)count);
    return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}
