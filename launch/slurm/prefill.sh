#!/usr/bin/env bash
# Prefills the first 128K tokens of a text on two nodes of four GPUs. The flags are those of `ringfill run`:
#     sbatch launch/slurm/prefill.sh --model meta-llama/Llama-3.1-8B-Instruct --prompt-file book.txt
# docs/clusters.md explains RINGFILL, LAUNCHER and LENGTH.
#SBATCH --job-name=ringfill-prefill
#SBATCH --output=%x-%j.out
#SBATCH --time=10
#SBATCH --nodes=2 --ntasks-per-node=4 --gpus-per-node=4 --cpus-per-task=4 --mem=64G
set -euo pipefail
ringfill=${RINGFILL:-build/bin/ringfill}
read -ra launcher <<<"${LAUNCHER:-srun --mpi=pmix --kill-on-bad-exit --cpu-bind=none}"
# Slurm 22.05 does not pass this on to srun. Under mpirun it would confine each host's daemon, and so all its ranks.
[[ ${launcher[0]} != *srun ]] || export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK
# Jobs of Open MPI 4 that share a TMPDIR can remove each other's session folder. Slurm makes this one on the other nodes.
TMPDIR=$(mktemp -d -t "ringfill-${SLURM_JOB_ID:-$$}.XXXX") && export TMPDIR
trap 'rm -rf "$TMPDIR"' EXIT

truncate=${LENGTH:-128K}
for word; do [[ ${word%%=*} != --truncate ]] || truncate=; done # the user's flag wins
"${launcher[@]}" "$ringfill" run ${truncate:+--truncate "$truncate"} "$@"
