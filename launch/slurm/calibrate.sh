#!/usr/bin/env bash
# Fits the sparse methods to the first 128K tokens of each text. The flags are those of `ringfill calibrate`:
#     sbatch launch/slurm/calibrate.sh --model meta-llama/Llama-3.1-8B-Instruct --prompt-file a.txt --prompt-file b.txt
# Without --out they go to the cache, where a later job with --attention bsfa finds them.
# docs/clusters.md explains RINGFILL, LAUNCHER and LENGTH.
#SBATCH --job-name=ringfill-calibrate
#SBATCH --output=%x-%j.out
#SBATCH --time=30
#SBATCH --nodes=1 --ntasks-per-node=4 --gpus-per-node=4 --cpus-per-task=4 --mem=64G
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
"${launcher[@]}" "$ringfill" calibrate ${truncate:+--truncate "$truncate"} "$@"
