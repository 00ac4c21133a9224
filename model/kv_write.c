#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <unistd.h>
#include <xxhash.h>

#include "base/sizes.h"
#include "base/text.h"
#include "model/kv_file.h"

static rf_status cannot_write(const rf_kv_target *target, int error) {
    return rf_fail("cannot write %s: %s.", target->path, strerror(error));
}

static int64_t head_bytes(const rf_kv_target *target) {
    return target->model->config.head_dim * (int64_t)rf_dtype_bytes(target->model->dtype);
}

static int64_t offset_of(const rf_kv_target *target, int tensor, int head, int position) {
    const int64_t run = (int64_t)tensor * target->model->config.kv_heads + head;
    return target->place.offset + (run * target->tokens + position) * head_bytes(target);
}

/* Every checksum has the same length, so the header can be written again when it is known. */
static rf_status put_header(rf_kv_target *target, uint64_t checksum) {
    const rf_config *config = &target->model->config;
    rf_kv_name names[2 * RF_MAX_LAYERS];
    rf_stored_tensor tensors[1 + 2 * RF_MAX_LAYERS] = {{"ids", RF_I32, 1, {target->tokens}, NULL}};
    for (int i = 0; i < 2 * config->layers; i++) {
        names[i] = rf_kv_tensor_name(i);
        tensors[1 + i] = (rf_stored_tensor){
            names[i].text, target->model->dtype, 4, {1, config->kv_heads, target->tokens, config->head_dim}, NULL};
    }
    const rf_label sum = rf_hex(checksum);
    const char *chat = target->chat ? "open" : "none";
    const char *const metadata[] = {
        "format", RF_KV_FORMAT, "version", "1", "chat", chat, "checksum", sum.text, RF_PROVENANCE_PAIRS(target->origin),
        NULL};
    if (fseeko(target->draft.stream, 0, SEEK_SET) != 0) return cannot_write(target, errno);
    return rf_safetensors_begin(&target->draft, tensors, 1 + 2 * config->layers, metadata);
}

rf_status rf_kv_create(rf_kv_target *target, const int32_t *ids) {
    RF_TRY(rf_draft_open(&target->draft, target->path));
    RF_TRY(put_header(target, 0));
    FILE *stream = target->draft.stream;
    fwrite(ids, sizeof *ids, (size_t)target->tokens, stream);
    if (fflush(stream) != 0 || ferror(stream)) return cannot_write(target, errno);
    target->checksum = XXH3_64bits(ids, (size_t)target->tokens * sizeof *ids);
    target->place.path = target->draft.temporary;
    target->place.offset = ftello(stream);

    /* Not posix_fallocate, which writes to every block of a file system that cannot reserve them. */
    const int64_t bytes = offset_of(target, 2 * target->model->config.layers, 0, 0);
    const bool reserved = fallocate(fileno(stream), 0, 0, bytes) == 0 || errno == EOPNOTSUPP;
    if (reserved && ftruncate(fileno(stream), bytes) == 0 && fsync(fileno(stream)) == 0) return RF_OK;
    return rf_fail("cannot write %s, which takes %s: %s.", target->path, rf_byte_size((uint64_t)bytes).text,
                   strerror(errno));
}

rf_status rf_kv_join(rf_kv_target *target) {
    target->finite = true;
    target->stream = fopen(target->place.path.text, "r+be");
    if (target->stream && setvbuf(target->stream, NULL, _IONBF, 0) == 0) return RF_OK;
    return rf_refuse("cannot write %s: %s. It must be on a file system that all ranks share.", target->path,
                     strerror(errno));
}

/* Ranks' pieces meet inside pages, and NFS keeps such writes apart only under a lock. */
static rf_status set_lock(const rf_kv_target *target, FILE *stream, short type) {
    const struct flock whole = {.l_type = type, .l_whence = SEEK_SET, .l_len = RF_DRAFT_LOCK_BYTE};
    if (TEMP_FAILURE_RETRY(fcntl(fileno(stream), F_SETLKW, &whole)) == 0) return RF_OK;
    return errno == ENOSYS ? RF_OK : cannot_write(target, errno); /* Lustre without locks, which needs none */
}

static rf_status write_block(rf_kv_target *target, int layer, rf_block block, rf_dtype dtype, const char *rows) {
    const int heads = target->model->config.kv_heads;
    const size_t dim = (size_t)target->model->config.head_dim, bytes = (size_t)(block.rows * head_bytes(target));
    float piece[RF_BLOCK_ROWS * RF_MAX_HEAD_DIM];
    for (int column = 0; column < 2 * heads; column++) {
        const int tensor = 2 * layer + column / heads, head = column % heads;
        for (int64_t row = 0; row < block.rows; row++)
            rf_convert((char *)piece + row * head_bytes(target), target->model->dtype,
                       rows + (size_t)((block.row + row) * 2 * heads + column) * dim * rf_dtype_bytes(dtype), dtype,
                       dim);
        target->finite &= rf_all_finite(piece, target->model->dtype, (size_t)block.rows * dim);
        target->checksum += rf_kv_piece_checksum(piece, bytes, tensor, head, block.position);
        if (fseeko(target->stream, offset_of(target, tensor, head, block.position), SEEK_SET) != 0 ||
            fwrite(piece, bytes, 1, target->stream) != 1)
            return cannot_write(target, errno);
    }
    return RF_OK;
}

rf_status rf_kv_write(rf_kv_target *target, int layer, int sequence, const rf_block *blocks, int count, rf_dtype dtype,
                      const void *from) {
    rf_status status = set_lock(target, target->stream, F_WRLCK);
    for (int i = 0; i < count && status == RF_OK; i++) {
        rf_block block = blocks[i];
        block.rows = (int)rf_min(block.rows, target->tokens - block.position);
        if (block.rows > 0 && rf_block_serves(block, sequence)) status = write_block(target, layer, block, dtype, from);
    }
    const rf_status unlocked = set_lock(target, target->stream, F_UNLCK);
    return status != RF_OK ? status : unlocked;
}

rf_status rf_kv_leave(rf_kv_target *target) {
    int error = fsync(fileno(target->stream)) == 0 ? 0 : errno;
    if (fclose(target->stream) != 0 && !error) error = errno;
    target->stream = NULL;
    return error ? cannot_write(target, error) : RF_OK;
}

rf_status rf_kv_commit(rf_kv_target *target, uint64_t checksum) {
    RF_TRY(set_lock(target, target->draft.stream, F_WRLCK)); /* until the stream is closed */
    RF_TRY(put_header(target, checksum));
    return rf_draft_commit(&target->draft);
}

void rf_kv_discard(rf_kv_target *target) {
    if (target->stream) fclose(target->stream);
    target->stream = NULL;
    rf_draft_discard(&target->draft);
}
