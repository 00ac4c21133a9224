#!/usr/bin/env bash
# Takes the place of sbatch, and first checks the job on this host, so that a mistake is not found after the queue:
#     launch/slurm/submit.sh --account=ACCOUNT launch/slurm/prefill.sh --model meta-llama/Llama-3.1-8B --prompt-file book.txt
# The check is `ringfill run --dry-run` with the script's own flags. It is made for a script whose header says that its
# flags are those of `ringfill run`. Any other is just submitted.
set -euo pipefail
ringfill=${RINGFILL:-build/bin/ringfill}

# The script is the first word that names a file with #SBATCH lines. The words after it are its flags.
for ((at = 1; at <= $#; at++)); do
    if [[ -f ${!at} ]] && grep -qs '^#SBATCH' "${!at}"; then break; fi
done
if ((at > $#)); then
    echo "usage: $0 [SBATCH-FLAG...] SCRIPT [RINGFILL-FLAG...]" >&2
    exit 2
fi

if grep -q '^# .*flags are those of .ringfill run.' "${!at}"; then
    RINGFILL=$ringfill LAUNCHER="env" bash "${!at}" --dry-run "${@:at+1}" >&2
fi
exec sbatch "$@"
