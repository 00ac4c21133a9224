#!/usr/bin/env bash
# Times a prefill on 1, 2, 4... all ranks, and plots the result. The flags are those of `ringfill bench prefill`:
#     sbatch launch/slurm/scaling.sh --model meta-llama/Llama-3.1-8B-Instruct --prompt-file book.txt
# It writes --out (scaling-JOB.csv), a row as each case ends, so `ringfill report` can plot a job cut short.
# docs/clusters.md explains RINGFILL, LAUNCHER and LENGTH.
#SBATCH --job-name=ringfill-scaling
#SBATCH --output=%x-%j.out
#SBATCH --time=60
#SBATCH --nodes=2 --ntasks-per-node=4 --gpus-per-node=4 --cpus-per-task=4 --mem=64G
set -euo pipefail
ringfill=${RINGFILL:-build/bin/ringfill}
read -ra launcher <<<"${LAUNCHER:-srun --mpi=pmix --kill-on-bad-exit --cpu-bind=none}"
# Slurm 22.05 does not pass this on to srun. Under mpirun it would confine each host's daemon, and so all its ranks.
[[ ${launcher[0]} != *srun ]] || export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK
# Jobs of Open MPI 4 that share a TMPDIR can remove each other's session folder. Slurm makes this one on the other nodes.
TMPDIR=$(mktemp -d -t "ringfill-${SLURM_JOB_ID:-$$}.XXXX") && export TMPDIR
trap 'rm -rf "$TMPDIR"' EXIT

length=${LENGTH:-8K,32K,128K} table=scaling-${SLURM_JOB_ID:-$$}.csv
for word; do [[ ${word%%=*} != --length ]] || length=; done
flags=()
while (($#)); do # the user's flags win
    case $1 in
    --out=*) set -- "${1%%=*}" "${1#*=}" "${@:2}" ;;
    --out) table=${2:?$1 needs a value} && shift 2 ;;
    *) flags+=("$1") && shift ;;
    esac
done
set -- ${flags[@]+"${flags[@]}"}

"${launcher[@]}" "$ringfill" bench prefill ${length:+--length "$length"} --out "$table" "$@"
"$ringfill" report "$table" >/dev/null # the study has printed the table
