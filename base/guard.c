#include "base/guard.h"

#include <stdint.h>
#include <sys/stat.h>
#include <unistd.h>

static rf_status spell_identity(const struct stat *facts, const char *name, rf_path *identity) {
    return rf_path_format(identity, "%ju:%ju/%s", (uintmax_t)facts->st_dev, (uintmax_t)facts->st_ino, name);
}

/* Empty where not even the folder exists: nothing can be read or written there. */
static rf_status identify(const char *path, rf_path *identity) {
    struct stat facts;
    identity->text[0] = '\0';
    if (strcmp(path, "-") == 0) return fstat(STDIN_FILENO, &facts) == 0 ? spell_identity(&facts, "", identity) : RF_OK;
    if (stat(path, &facts) == 0) return spell_identity(&facts, "", identity);

    rf_path target, folder;
    if (rf_follow_links(path, &target) != RF_OK) return RF_OK;
    const char *name = rf_split_path(target.text, &folder);
    return stat(folder.text, &facts) == 0 ? spell_identity(&facts, name, identity) : RF_OK;
}

static rf_status claim(rf_guard *guard, const char *flag, const char *path, bool written) {
    rf_path identity;
    RF_TRY(identify(path, &identity));
    if (!identity.text[0]) return RF_OK;

    const json_t *earlier = json_object_get(guard->claims, identity.text);
    if (earlier) {
        const char *other = json_string_value(json_array_get(earlier, 0));
        if (!written && json_is_false(json_array_get(earlier, 1))) return RF_OK;
        return rf_refuse("%s and %s both name %s. Give each its own file.", written ? flag : other,
                         written ? other : flag, rf_file_name(path));
    }
    if (!guard->claims) guard->claims = json_object();
    json_t *entry = json_pack("[ob]", json_string_nocheck(flag), written);
    if (json_object_set_new_nocheck(guard->claims, identity.text, entry) == 0) return RF_OK;
    return rf_fail("out of host memory for the names of the job's files.");
}

rf_status rf_guard_input(rf_guard *guard, const char *flag, const char *path) {
    return path ? claim(guard, flag, path, false) : RF_OK;
}

static bool is_open_as(int descriptor, const char *path) {
    struct stat opened, named;
    return fstat(descriptor, &opened) == 0 && stat(path, &named) == 0 && rf_same_inode(&opened, &named);
}

static rf_status claim_output(rf_guard *guard, const char *flag, const char *path) {
    RF_TRY(rf_check_output(path));
    if (is_open_as(STDOUT_FILENO, path) || is_open_as(STDERR_FILENO, path))
        return rf_refuse("%s names %s, where the job's standard %s goes. Give each its own file.", flag, path,
                         is_open_as(STDOUT_FILENO, path) ? "output" : "error");
    if (rf_came_on_stdin(path))
        return rf_refuse("%s and standard input both name %s. Give each its own file.", flag, path);
    return claim(guard, flag, path, true);
}

rf_status rf_guard_output(rf_guard *guard, const char *flag, const char *path) {
    if (!path) return RF_OK;
    RF_TRY(claim_output(guard, flag, path));
    return rf_check_writable(path);
}

rf_status rf_guard_log(rf_guard *guard, const char *flag, const char *path) {
    if (!path) return RF_OK;
    RF_TRY(claim_output(guard, flag, path));
    return access(path, F_OK) == 0 ? RF_OK : rf_check_writable(path);
}

void rf_guard_close(rf_guard *guard) {
    json_decref(guard->claims);
    guard->claims = NULL;
}
