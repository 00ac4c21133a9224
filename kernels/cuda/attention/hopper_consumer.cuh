/* The warps of the Hopper kernel that compute. Each takes 16 rows from the scores to the output. */
#ifndef RF_KERNELS_CUDA_ATTENTION_HOPPER_CONSUMER_CUH
#define RF_KERNELS_CUDA_ATTENTION_HOPPER_CONSUMER_CUH

#include "kernels/cuda/attention/gate.cuh"
#include "kernels/cuda/attention/hopper_shared.cuh"
#include "kernels/cuda/attention/mask.cuh"
#include "kernels/cuda/attention/state.cuh"

namespace rf {

template <class T, int DIM, bool GATED>
struct Consumer {
    using Shared = HopperShared<DIM, GATED>;
    static constexpr int KEYS = Shared::STEP_KEYS;

    const rf_attention &call;
    Shared &shared;
    const int group; /* the warpgroup, 0 or 1 */

    QueryFragments<DIM> queries{};
    Running<1, DIM> running{};
    uint32_t key = 0, value = 0, poll = 0; /* the entry of each queue that is in hand */

    /* The rows that pad a short block repeat its last. */
    __device__ __forceinline__ void take_queries(const Work &work) {
        const int own_row = min(warp_index() * SLAB_ROWS + lane_index() % SLAB_ROWS, work.block.rows - 1);
        const uint32_t row = RF_BLOCK_ROWS - work.block.rows + own_row;
        for (int i = 0; i < Shared::QUERY_SLOTS; i++) shared.keys.take(key + i);
        queries.load(shared.keys.at(key + row / KEYS), row % KEYS);
        key += Shared::QUERY_SLOTS;
    }

    /* Waits for a batch's first scores. They prove that Q has been read, which would otherwise take a fence, and that
     * would wait for the last item's stores too. */
    __device__ __forceinline__ void wait_first_scores(const Batch &batch) {
        wait_products(); /* the first scores */
        for (int i = 1; i <= Shared::QUERY_SLOTS; i++) {
            if (batch.first) shared.keys.release(key - i);
        }
    }

    /* Adds the weights that a batch's last kept step has left. */
    __device__ __forceinline__ void add_last_values(const Weights<1, KEYS> &weights) {
        start_values<T>(running, weights, shared.values.take(value));
        wait_products(); /* the last product */
        pin(running.out);
        shared.values.release(value++);
    }

    /* Without a gate, the warpgroups start their products by turns, so each has its softmax while the other's run. */
    __device__ __forceinline__ void take_turn() const { meet_at(TURN_BARRIERS + group, CONSUMERS); }
    __device__ __forceinline__ void pass_turn() const { pass_by(TURN_BARRIERS + 1 - group, CONSUMERS); }

    /* Turns the scores of the pair of tiles from `first` on into exponentials. */
    __device__ __forceinline__ Rise<1> weigh_pair(Scores<1, KEYS> &scores, const Batch &batch, int first) {
        pin(scores.at);
        shared.keys.release(key++);
        const Tile *pair = &batch.visit.tiles[first];
        if (pair[0].edge | pair[1].edge) {
            mask(scores, call, batch.work, pair[0], 0);
            mask(scores, call, batch.work, pair[1], 1);
        }
        const Rise<1> rise = raise_maxima(running, thread_maxima(scores), call.scale);
        exponentiate(running, scores, call.scale);
        pin(scores.at);
        return rise;
    }

    __device__ __forceinline__ Weights<1, KEYS> settle(const Rise<1> &rise, const Scores<1, KEYS> &exponentials) {
        rescale(running, rise);
        Weights<1, KEYS> weights = rounded<T>(exponentials);
        pin(running.out);
        pin(weights.at);
        return weights;
    }

    /* A pair's softmax runs beside the product of the pair before with its V. */
    __device__ __forceinline__ void visit_pairs(const Batch &batch, int count) {
        Scores<1, KEYS> scores;
        shared.keys.take(key);
        take_turn();
        start_scores<T>(scores, queries, shared.keys.at(key));
        pass_turn();
        wait_first_scores(batch);
        Weights<1, KEYS> weights = settle(weigh_pair(scores, batch, 0), scores);
        if (count > 2) shared.keys.take(key);

        for (int first = 2; first < count; first += 2) {
            take_turn();
            start_scores<T>(scores, queries, shared.keys.at(key));
            start_values<T>(running, weights, shared.values.take(value));
            pass_turn();
            wait_products<1>(); /* this pair's scores */
            const Rise<1> rise = weigh_pair(scores, batch, first);
            if (first + 2 < count) shared.keys.take(key); /* a branch, which keeps the next wait after the softmax */
            wait_products();                              /* the last pair's product */
            pin(running.out);
            shared.values.release(value++);
            weights = settle(rise, scores);
        }
        add_last_values(weights);
    }

    /* What the gated steps of a batch hand on. */
    struct Pending {
        Weights<1, KEYS> weights; /* of the last kept tile, which running.out still lacks */
        bool any;
        Tile tile; /* the next, read before its scores are waited for */
    };

    /* Takes in a tile whose scores are ready, while the tensor cores score the next. The vote is cast first, and the
     * next scores start before the verdict is read. There are no turns: all that a warpgroup ever needs of the other is
     * its vote, and it waits for that with a product of its own under way.
     *
     * ptxas serializes all products if one is conditional. So the last tile is scored a second time, and the first to
     * be kept adds weights of zero times its own K. */
    __device__ __forceinline__ void gated_step(const Batch &batch, int index, int count, Scores<1, KEYS> &scores,
                                               Scores<1, KEYS> &next_scores, Pending &pending) {
        if (pending.tile.edge) mask(scores, call, batch.work, batch.visit.tiles[index]);
        const PerRow<1> maxima = thread_maxima(scores);
        const float score = share_of_score(call, batch.work, maxima, running.max);
        bool keep = shared.polls.vote(poll, pending.tile, score, batch.work.threshold);

        const int ahead = index + 1 < count;
        start_scores<T>(next_scores, queries, shared.keys.at(key + ahead));
        pending.tile = batch.visit.tiles[index + ahead];
        if (!keep) keep = __any_sync(ALL_LANES, shared.polls.keeps(poll));
        if (keep) {
            start_values<T>(running, pending.weights, pending.any ? shared.values.take(value) : shared.keys.at(key));
            const Rise<1> rise = raise_maxima(running, maxima, call.scale);
            exponentiate(running, scores, call.scale);
            pin(scores.at);
            if (index + 2 < count) shared.keys.take(key + 2); /* a branch, as above */
            wait_products();                                  /* the next scores, and the last weights' product */
            pin(running.out);
            if (pending.any) shared.values.release(value++);
            pending.weights = settle(rise, scores);
            pending.any = true;
        } else {
            if (index + 2 < count) shared.keys.take(key + 2);
            wait_products(); /* the next scores alone */
        }
        pin(next_scores.at);
        shared.keys.release(key++);
        poll++;
    }

    __device__ __forceinline__ void visit_gated(const Batch &batch, int count) {
        Scores<1, KEYS> even{}, odd{};
        Pending pending = {{}, false, batch.visit.tiles[0]};
        pin(pending.weights.at);
        pin(even.at);
        pin(odd.at);
        start_scores<T>(even, queries, shared.keys.take(key));
        if (count > 1) shared.keys.take(key + 1);
        wait_first_scores(batch);
        pin(even.at);

        for (int index = 0; index < count; index += 2) {
            gated_step(batch, index, count, even, odd, pending);
            if (index + 1 == count) break;
            gated_step(batch, index + 1, count, odd, even, pending);
        }
        if (pending.any) add_last_values(pending.weights);
    }

    /* Returns false when there is no more work. The shuffle tells the compiler that the warp takes one path. */
    __device__ __forceinline__ bool run_batch(const Batch &batch) {
        const int count = __shfl_sync(ALL_LANES, batch.count, 0);
        if (count == NO_MORE_WORK) return false;
        if (__any_sync(ALL_LANES, batch.first)) {
            enter(running, call, batch.work);
            if (count > 0) take_queries(batch.work);
        }
        if (count > 0) {
            pin(queries.at);
            pin(running.out);
            if constexpr (GATED)
                visit_gated(batch, count);
            else
                visit_pairs(batch, count);
        }
        if (__any_sync(ALL_LANES, batch.last)) leave<T>(running, call, batch.work);
        return true;
    }

    __device__ __forceinline__ void run() {
        if (!GATED && group == 1) pass_turn();
        uint32_t n = 0;
        for (; run_batch(shared.batches.take(n)); n++) {
            __syncwarp();
            shared.batches.release(n);
        }
        if (!GATED && group == 0) take_turn(); /* which leaves no barrier half met */
        shared.batches.release(n);
    }
};

} // namespace rf
#endif
