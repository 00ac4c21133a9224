#include "base/mapping.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

/* No thread reads a mapping while it holds the lock, so the handler may wait for it. */
static atomic_flag list_lock = ATOMIC_FLAG_INIT;
static rf_mapping *open_mappings;
static struct sigaction earlier_action;

static void lock_list(void) {
    while (atomic_flag_test_and_set(&list_lock)) continue;
}

static void unlock_list(void) { atomic_flag_clear(&list_lock); }

/* Puts zeros in place of the mapping that holds an address, if one does. */
static bool blank_out(const void *address) {
    bool blanked = false;
    lock_list();
    for (rf_mapping *mapping = open_mappings; mapping; mapping = mapping->next) {
        if ((uintptr_t)address - (uintptr_t)mapping->data >= mapping->bytes) continue;
        mapping->lost = true;
        blanked = mmap(mapping->data, mapping->bytes, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) !=
                  MAP_FAILED;
    }
    unlock_list();
    return blanked;
}

/* Returning runs the access again: on the zeros, or under the earlier action. */
static void on_bus_error(int number, siginfo_t *info, void *context) {
    (void)context;
    const bool sent = info->si_code <= 0; /* by kill, so that no access will raise it again */
    if (!sent && blank_out(info->si_addr)) return;
    sigaction(number, &earlier_action, NULL);
    if (sent) raise(number);
}

rf_status rf_mapping_open(rf_mapping *mapping, const char *path, int descriptor, size_t bytes) {
    if (!realpath(path, mapping->path.text)) RF_TRY(rf_path_format(&mapping->path, "%s", path));
    if (fstat(descriptor, &mapping->facts) != 0) return rf_fail("cannot read %s: %s.", path, strerror(errno));
    char *data = mmap(NULL, bytes, PROT_READ, MAP_PRIVATE, descriptor, 0);
    if (data == MAP_FAILED) return rf_fail("cannot map %s: %s.", path, strerror(errno));
    mapping->data = data;
    mapping->bytes = bytes;

    lock_list();
    if (!open_mappings)
        sigaction(SIGBUS, &(struct sigaction){.sa_sigaction = on_bus_error, .sa_flags = SA_SIGINFO}, &earlier_action);
    mapping->next = open_mappings;
    open_mappings = mapping;
    unlock_list();
    return RF_OK;
}

/* Opened anew, since NFS asks its server only then. */
static bool was_written(const rf_mapping *mapping) {
    const int file = open(mapping->path.text, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    if (file < 0) return false;
    const struct stat *then = &mapping->facts;
    struct stat now;
    const bool same_file = fstat(file, &now) == 0 && rf_same_inode(&now, then);
    close(file);
    return same_file && (now.st_size != then->st_size || now.st_mtim.tv_sec != then->st_mtim.tv_sec ||
                         now.st_mtim.tv_nsec != then->st_mtim.tv_nsec);
}

rf_status rf_mapping_check(const rf_mapping *mapping) {
    if (was_written(mapping))
        return rf_fail("%s was changed while the job read it. Run the job again once the file is whole.",
                       mapping->path.text);
    return mapping->lost ? rf_fail("%s was cut short or became unreadable while the job read it.", mapping->path.text)
                         : RF_OK;
}

void rf_mapping_close(rf_mapping *mapping) {
    if (!mapping->data) return;
    lock_list();
    rf_mapping **link = &open_mappings;
    while (*link != mapping) link = &(*link)->next;
    *link = mapping->next;
    struct sigaction current;
    if (!open_mappings && sigaction(SIGBUS, NULL, &current) == 0 && current.sa_sigaction == on_bus_error)
        sigaction(SIGBUS, &earlier_action, NULL);
    unlock_list();
    munmap(mapping->data, mapping->bytes);
    mapping->data = NULL;
}
