/* Flash attention on mma.sync, with the gate.
 *
 * A block takes 128 queries of one head and walks its tiles of 64 keys. Each warp owns one or two slabs of 16 rows from
 * the scores to the output, and all warps copy. K and V have two buffers each, used by turns.
 *
 * The gate's vote is the one barrier that a tile needs. Before it, each thread waits for its copies. So after the vote
 * on tile i, K(i + 1) and any V asked for earlier are there for all, nobody still reads K(i), and nobody reads a V
 * older than the last that was kept.
 *
 *   head dim   warps x slabs   loop          registers: out, scores, weights, Q   shared memory   blocks an SM
 *   64         4 x 2           score_ahead   64, 64, 32, 32                       40 KB           2
 *   128        8 x 1           score_ahead   64, 32, 16, 32                       76 KB           1
 *   128        4 x 2           in_step       128, 64, in the scores', none        104 KB          2, on an H100
 */
#ifndef RF_KERNELS_CUDA_ATTENTION_MMA_KERNEL_CUH
#define RF_KERNELS_CUDA_ATTENTION_MMA_KERNEL_CUH

#include "kernels/cuda/attention/gate.cuh"
#include "kernels/cuda/attention/mask.cuh"
#include "kernels/cuda/attention/mma_tiles.cuh"
#include "kernels/cuda/attention/state.cuh"

namespace rf {

template <class T, int DIM, int SLABS>
struct MmaBlock {
    static constexpr int WARPS = RF_BLOCK_ROWS / SLAB_ROWS / SLABS, THREADS = WARPS * WARP;
    static constexpr int TILE_BYTES = RF_TILE_KEYS * DIM * 2;

    /* Whether the output leaves registers for Q and for one tile's weights beside the next one's scores. */
    static constexpr bool ROOMY = SLABS * DIM <= 128;
    using Queries = std::conditional_t<ROOMY, HeldQueries<SLABS, DIM>, SharedQueries<SLABS, DIM>>;

    /* Tiles of shared memory. A Q bound for registers passes through V's, which are idle until the first vote. */
    static constexpr int K_TILE = 0, V_TILE = 2, Q_TILE = ROOMY ? V_TILE : 4;

    struct Shared {
        char tiles[Q_TILE + RF_TILES_PER_BLOCK][TILE_BYTES];
        Visit<THREADS> visit;
        Gate<WARPS> gate;
        Work work;         /* here, these take no registers from the main loop */
        const char *k, *v; /* the KV head's first row in each */
    };

    const rf_attention &call;
    Shared &shared;
    Running<SLABS, DIM> running;

    __device__ __forceinline__ uint32_t buffer(int first, int turn) const {
        return shared_address(shared.tiles) + (first + (turn & 1)) * TILE_BYTES;
    }

    __device__ __forceinline__ void fetch_keys(int turn, int count) const {
        if (turn < count) {
            const Tile &tile = shared.visit.tiles[turn];
            copy_rows<RF_TILE_KEYS, DIM, THREADS, Padding::before>(buffer(K_TILE, turn), shared.k, call.k.row_stride,
                                                                   tile.row, tile.keys);
        }
        commit_copies();
    }

    __device__ __forceinline__ void fetch_values(int turn, const Tile &tile) const {
        copy_rows<RF_TILE_KEYS, DIM, THREADS, Padding::before>(buffer(V_TILE, turn), shared.v, call.v.row_stride,
                                                               tile.row, tile.keys);
        commit_copies();
    }

    /* Scores a tile and votes on it. */
    __device__ __forceinline__ bool judge(const Queries &queries, int turn, const Tile &tile, Scores<SLABS> &scores,
                                          PerRow<SLABS> &maxima) const {
        scores = score<T, SLABS, DIM>(queries, buffer(K_TILE, turn));
        if (tile.edge) mask(scores, call, shared.work, tile);
        maxima = thread_maxima(scores);
        wait_copies<0>(); /* the next K, and any V */
        return shared.gate.keeps(call, shared.work, tile, turn, share_of_score(call, shared.work, maxima, running.max));
    }

    /* A kept tile's weights wait in registers until the next is kept, while its V travels. Their product then shares a
     * stretch of code with that tile's exponentials: the barrier keeps the warps in step, so without that the tensor
     * cores would idle through every softmax. Returns how many tiles it kept. */
    __device__ __forceinline__ int score_ahead(const Queries &queries, int count) {
        Weights<SLABS> weights{};
        int kept = 0;
        for (int turn = 0; turn < count; turn++) {
            const Tile tile = shared.visit.tiles[turn];
            Scores<SLABS> scores;
            PerRow<SLABS> maxima;
            const bool keep = judge(queries, turn, tile, scores, maxima);
            if (keep) fetch_values(kept, tile);
            fetch_keys(turn + 2, count);
            if (!keep) continue;

            if (kept == 0) {
                weights = softmax<T>(running, scores, maxima, call.scale);
            } else {
                const Rise<SLABS> rise = raise_maxima(running, maxima, call.scale);
                add_values<T>(running, weights, buffer(V_TILE, kept - 1));
                exponentiate(running, scores, call.scale);
                weights = rounded<T>(scores);
                rescale(running, rise);
            }
            kept++;
        }
        if (kept > 0) {
            wait_copies<0>();
            __syncthreads(); /* the last V is there */
            add_values<T>(running, weights, buffer(V_TILE, kept - 1));
        }
        return kept;
    }

    /* With no registers to spare, a tile is finished in its own turn. A V that is sure to be needed travels behind the
     * scores. A gated one costs a second barrier, and the SM's other block has the tensor cores meanwhile. */
    __device__ __forceinline__ int in_step(const Queries &queries, int count) {
        int kept = 0;
        for (int turn = 0; turn < count; turn++) {
            const Tile tile = shared.visit.tiles[turn];
            if (!tile.gated) fetch_values(turn, tile);
            Scores<SLABS> scores;
            PerRow<SLABS> maxima;
            const bool keep = judge(queries, turn, tile, scores, maxima);
            if (keep && tile.gated) fetch_values(turn, tile);
            fetch_keys(turn + 2, count);
            if (!keep) continue;
            const Weights<SLABS> weights = softmax<T>(running, scores, maxima, call.scale);
            if (tile.gated) {
                wait_copies<1>();
                __syncthreads(); /* this V is there, though the K after it may not be */
            }
            add_values<T>(running, weights, buffer(V_TILE, turn));
            kept++;
        }
        return kept;
    }

    /* Starts a batch with its first two tiles of K in place. */
    __device__ __forceinline__ void prime(int count) const {
        fetch_keys(0, count);
        fetch_keys(1, count);
        wait_copies<1>();
        __syncthreads(); /* Q and the first K are there */
    }

    __device__ __forceinline__ void run() {
        const Work &work = shared.work;
        int place = Visit<THREADS>::first_place(call);
        int count = shared.visit.next_batch(call, work, place);
        if (count == 0 && only_updates_state(call)) return;

        if (count > 0) {
            copy_rows<RF_BLOCK_ROWS, DIM, THREADS, Padding::after>(buffer(Q_TILE, 0), head_of(call.q, work.head),
                                                                   call.q.row_stride, work.block.row, work.block.rows);
            prime(count);
        }
        enter(running, call, work);

        if (count > 0) {
            const Queries queries(buffer(Q_TILE, 0));
            while (true) {
                const int kept = ROOMY ? score_ahead(queries, count) : in_step(queries, count);
                if (thread_index() == 0) count_tiles(call.counts, count, kept);
                count = shared.visit.next_batch(call, work, place);
                if (count == 0) break;
                prime(count);
            }
        }
        leave<T>(running, call, work);
    }
};

/* What every GPU from sm_80 on gives a block, and all that sm_86 does. */
constexpr size_t SM86_SHARED_BYTES = size_t{99} * 1024;

template <class Block>
__global__ void __launch_bounds__(Block::THREADS, 256 / Block::THREADS) mma_kernel(rf_attention call, int sweep_heads) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 900
    if (sizeof(typename Block::Shared) > SM86_SHARED_BYTES) __trap(); /* mma.cu never chooses it */
#endif
    auto &shared = shared_memory<typename Block::Shared>();
    if (thread_index() == 0) {
        shared.work = find_work(call, sweep_heads, static_cast<int>(blockIdx.x));
        shared.k = head_of(call.k, shared.work.kv_head);
        shared.v = head_of(call.v, shared.work.kv_head);
    }
    __syncthreads();
    Block{call, shared, {}}.run();
}

} // namespace rf
#endif
