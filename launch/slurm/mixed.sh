#!/usr/bin/env bash
# Prefills the first 128K tokens of a text on four H100s and four A6000s, which share them by measured speed.
# The flags are those of `ringfill run`:
#     sbatch launch/slurm/mixed.sh --model meta-llama/Llama-3.1-8B-Instruct --prompt-file book.txt
# Spell the GPUs' types below as `sinfo -o '%P %G'` does, and give each half its --partition if they have their own.
# docs/clusters.md explains RINGFILL and LENGTH.
#SBATCH --job-name=ringfill-mixed
#SBATCH --output=%x-%j.out
#SBATCH --time=10
#SBATCH --nodes=1 --ntasks-per-node=4 --gpus-per-node=h100:4 --cpus-per-task=4 --mem=64G
#SBATCH hetjob
#SBATCH --nodes=1 --ntasks-per-node=4 --gpus-per-node=a6000:4 --cpus-per-task=4 --mem=64G
set -euo pipefail
ringfill=${RINGFILL:-build/bin/ringfill}
# Jobs of Open MPI 4 that share a TMPDIR can remove each other's session folder. Slurm makes this one on the other nodes.
TMPDIR=$(mktemp -d -t "ringfill-${SLURM_JOB_ID:-$$}.XXXX") && export TMPDIR
trap 'rm -rf "$TMPDIR"' EXIT

truncate=${LENGTH:-128K}
for word; do [[ ${word%%=*} != --truncate ]] || truncate=; done # the user's flag wins
job=("$ringfill" run ${truncate:+--truncate "$truncate"} "$@")
if [[ ${1:-} == --dry-run ]]; then
    "${job[@]}"
    exit
fi

# One world of both halves: mpirun would see only the first. --cpu-bind holds for one half alone.
srun --mpi=pmix --kill-on-bad-exit \
    --het-group=0 --cpu-bind=none --cpus-per-task="$SLURM_CPUS_PER_TASK_HET_GROUP_0" "${job[@]}" : \
    --het-group=1 --cpu-bind=none --cpus-per-task="$SLURM_CPUS_PER_TASK_HET_GROUP_1" "${job[@]}"
