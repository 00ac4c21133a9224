#ifndef RF_MODEL_SPARSE_BLASST_H
#define RF_MODEL_SPARSE_BLASST_H

/* [RF_BLASST_STEPS + 1, 1, 1]: entry i is the `a` that drops a share i / RF_BLASST_STEPS of the tiles below the
 * diagonal, over all layers and heads. Where no `a` drops that many, it is the least that drops all it can. */
#define RF_BLASST_TABLE "blasst.a"
enum { RF_BLASST_STEPS = 100 };

#endif
