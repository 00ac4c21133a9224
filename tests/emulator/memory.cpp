#include "tests/emulator/memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <map>

#include "base/sizes.h"
#include "tests/emulator/settings.h"
#include "tests/emulator/streams.h"

namespace emulator {
namespace {

constexpr int64_t ALIGNMENT = 256;
constexpr size_t MOST_POISON = size_t{256} << 20; /* so that a test can use a few rows of a vast tensor */

struct Allocation {
    Memory kind;
    char *data, *pages;
    size_t bytes, page_bytes; /* the guard page comes after those */
};

std::map<const void *, Allocation, std::greater<>> allocations;
size_t device_bytes = 0;

/* A pointer just past the end counts: an empty tensor may lie there. */
const Allocation *find(const void *pointer) {
    const auto found = allocations.lower_bound(pointer);
    return found != allocations.end() && pointer <= found->second.data + found->second.bytes ? &found->second : nullptr;
}

void protect(const std::vector<const void *> &pointers, int protection) {
    for (const void *pointer : pointers) {
        const Allocation *found = find(pointer);
        if (found && found->kind == Memory::device) mprotect(found->pages, found->page_bytes, protection);
    }
}

cudaError_t allocate(Memory kind, void **data, size_t bytes) {
    if (kind == Memory::device && bytes > settings().model.totalGlobalMem - device_bytes) {
        return cudaErrorMemoryAllocation;
    }
    const size_t padded = rf_round_up(static_cast<int64_t>(bytes), ALIGNMENT);
    const size_t page_bytes = rf_round_up(static_cast<int64_t>(padded), getpagesize());
    void *pages =
        mmap(nullptr, page_bytes + getpagesize(), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (pages == MAP_FAILED) return cudaErrorMemoryAllocation;
    mprotect(pages, page_bytes, PROT_READ | PROT_WRITE);
    memset(pages, POISON, std::min(page_bytes, MOST_POISON));

    char *start = static_cast<char *>(pages) + (page_bytes - padded);
    allocations[start] = {kind, start, static_cast<char *>(pages), bytes, page_bytes};
    if (kind == Memory::device) device_bytes += bytes;
    protect({start}, PROT_NONE);
    *data = start;
    return cudaSuccess;
}

/* As on a GPU, freeing first waits for all queued work. */
cudaError_t release(Memory kind, void *data) {
    if (!data) return cudaSuccess;
    const auto found = allocations.find(data);
    if (found == allocations.end() || found->second.kind != kind) fault("%p is not memory that this call frees", data);
    cudaDeviceSynchronize();
    munmap(found->second.pages, found->second.page_bytes + getpagesize());
    if (kind == Memory::device) device_bytes -= found->second.bytes;
    allocations.erase(found);
    return cudaSuccess;
}

bool agrees(cudaMemcpyKind kind, Memory to, Memory from) {
    const bool to_device = kind == cudaMemcpyHostToDevice || kind == cudaMemcpyDeviceToDevice;
    const bool from_device = kind == cudaMemcpyDeviceToHost || kind == cudaMemcpyDeviceToDevice;
    return kind == cudaMemcpyDefault ||
           (to_device == (to == Memory::device) && from_device == (from == Memory::device));
}

} // namespace

Memory memory_at(const void *data, size_t bytes) {
    const Allocation *found = find(data);
    if (!found) return Memory::pageable;
    const size_t offset = static_cast<const char *>(data) - found->data;
    if (bytes > found->bytes - offset) {
        fault("%zu bytes at offset %zu overrun an allocation of %zu", bytes, offset, found->bytes);
    }
    return found->kind;
}

Access::Access(std::vector<const void *> named) : pointers(std::move(named)) {
    protect(pointers, PROT_READ | PROT_WRITE);
}

Access::~Access() { protect(pointers, PROT_NONE); }

} // namespace emulator

using namespace emulator;

cudaError_t cudaMalloc(void **data, size_t bytes) { return allocate(Memory::device, data, bytes); }
cudaError_t cudaMallocHost(void **data, size_t bytes) { return allocate(Memory::pinned, data, bytes); }
cudaError_t cudaFree(void *data) { return release(Memory::device, data); }
cudaError_t cudaFreeHost(void *data) { return release(Memory::pinned, data); }

cudaError_t cudaMemGetInfo(size_t *unused, size_t *total) {
    *total = settings().model.totalGlobalMem;
    *unused = *total - device_bytes;
    return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void *to, int value, size_t bytes, cudaStream_t stream) {
    if (memory_at(to, bytes) == Memory::pageable) return cudaErrorInvalidValue;
    return enqueue(stream, [=] {
        const Access access({to});
        memset(to, value, bytes);
        return true;
    });
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, cudaMemcpyKind kind, cudaStream_t stream) {
    const Memory target = memory_at(to, bytes), source = memory_at(from, bytes);
    if (!agrees(kind, target, source)) return cudaErrorInvalidValue;
    const char *first = static_cast<const char *>(std::min<const void *>(to, from));
    if (first + bytes > std::max<const void *>(to, from)) fault("a copy of %zu bytes overlaps itself", bytes);
    const cudaError_t error = enqueue(stream, [=] {
        const Access access({to, from});
        memcpy(to, from, bytes);
        return true;
    });
    if (error == cudaSuccess && (target == Memory::pageable || source == Memory::pageable)) expect_synchronize(stream);
    return error;
}
