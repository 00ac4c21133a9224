#!/usr/bin/env bash
# Usage: launch/demo.sh [CALIBRATION-TEXT TEST-TEXT [TOKENS]]
# Builds ringfill, gets a small model, calibrates BSFA on one text, and prefills another with dense attention and with
# BSFA. Then it answers a question about that text: $QUESTION, if that is set. On a GPU it ends with 128K tokens.
# Texts are cut to TOKENS (default: 8K, the model's limit). Without texts it reads the licences in
# /usr/share/common-licenses, the longest prose that every Debian and Ubuntu machine has.
# Where the model cannot be downloaded, it runs on built-in weights, which show speed alone.
set -euo pipefail
# shellcheck source=launch/install.sh
source "$(dirname "${BASH_SOURCE[0]}")/install.sh"
# shellcheck source=launch/local_mpi.sh
source "$root/launch/local_mpi.sh"
[[ ${1:-} != -* && $# != 1 && $# -le 3 ]] || usage "$1"

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
tokens=${3:-8K}
[[ $tokens =~ ^[1-9][0-9]*[kK]?$ ]] || die "TOKENS must be a count such as 2048 or 4K, not '$tokens'."
tokens=$((${tokens/[kK]/*1024}))
if (($# == 0)); then
    licences=/usr/share/common-licenses
    [[ -d $licences ]] || die "this machine has no $licences. Give two texts: launch/demo.sh a.txt b.txt"
    cat $licences/{MPL-1.1,GFDL-1.3} >"$work/calibration.txt"
    cat $licences/{Apache-2.0,GPL-3} >"$work/test.txt"
    : "${QUESTION:=According to the licence above, who is the Licensor?}"
    set -- "$work/calibration.txt" "$work/test.txt"
fi
for text in "$1" "$2"; do
    [[ -f $text && -r $text ]] || die "cannot read the text file $text."
done
[[ ! $1 -ef $2 ]] || say "both texts are $1, which flatters BSFA."

ranks=2
ringfill() { mpirun --bind-to none -np $ranks "$build/bin/ringfill" "$@" </dev/null; }

# Two ranks divide the cores or take a GPU each. They would slow each other down on one GPU, which NCCL refuses.
choose_ranks() {
    local report
    echo 1 2 3 >"$work/few.ids"
    report=$(ringfill run --model random:tiny --ids-file "$work/few.ids" --json 2>"$work/notes") ||
        die "ringfill cannot run here:"$'\n'"$(<"$work/notes")"
    [[ $report == *'"device": "cuda"'* ]] && device=cuda || device=cpu
    if [[ $device == cuda && $report != *'"transport": "nccl"'* ]]; then ranks=1; fi
    if [[ $device == cpu ]] && ! find_nvcc >/dev/null && nvidia-smi --list-gpus &>/dev/null; then
        say "this machine has a GPU, but ringfill was built without CUDA. Put a CUDA Toolkit's nvcc on PATH to use it."
    fi
}

# In a subshell, so that a client that cannot be installed does not end the demo.
get_model() (
    have hf || { python_install "$tools/hf" 'huggingface_hub==1.*' && PATH=$tools/hf/bin:$PATH; }
    download_small_model hf
)

# The key tiles that a block of queries keeps beside those on the diagonal: a quarter and an eighth of the last block's.
levels_for() { levels=($(($1 < 512 ? 2 : $1 / 256)) $(($1 < 512 ? 1 : $1 / 512))); }

# compare MODEL TOKENS INPUT-FLAG CALIBRATION-INPUT TEST-INPUT [RUN-FLAG...]: prints dense attention beside BSFA.
compare() {
    local job=(--model "$1" --truncate "$2" "$3") attention calibration reports=()
    levels_for "$2"
    say "calibrating $1"
    rm -f "$work/calibration"
    ringfill calibrate "${job[@]}" "$4" --keep "${levels[0]},${levels[1]}" --out "$work/calibration" >/dev/null || return
    for attention in dense "${levels[@]/#/bsfa:keep=}"; do
        say "prefilling with $attention"
        calibration=()
        [[ $attention == dense ]] || calibration=(--calibration "$work/calibration")
        reports+=("$work/$attention.json")
        ringfill run "${job[@]}" "$5" --attention "$attention" "${calibration[@]}" "${@:6}" --json >"${reports[-1]}" ||
            return
    done
    python3 "$root/launch/demo_table.py" "$1" "${reports[@]}"
}

# compare_built_in SHAPE TOKENS: the same, with seeded weights and ids.
compare_built_in() {
    local seed
    for seed in 1 2; do
        awk "BEGIN { srand($seed); for (i = 0; i < $2; i++) print int(rand() * 512) }" >"$work/$seed.ids"
    done
    compare "random:$1" "$2" --ids-file "$work/1.ids" "$work/2.ids"
}

answer() {
    local question=${QUESTION:-What is this text about?} most=48
    printf '\n%s\n' "$question"
    ringfill run --model "$small_model" --prompt-file "$1" --truncate $((tokens < 8192 - most ? tokens : 8192 - most)) \
        --chat --question "$question" --generate $most \
        --attention "bsfa:keep=${levels[0]}" --calibration "$work/calibration"
}

"$root/launch/build.sh" ringfill
have python3 || apt_install python3 || die "the demo's tables need python3."
choose_ranks

say "getting $small_model"
if get_model &>"$work/download.log"; then
    compare "$small_model" "$tokens" --prompt-file "$1" "$2" --logprobs
    answer "$2"
else
    say "cannot download $small_model: $(grep . "$work/download.log" | tail -n 1)"
    say "running on built-in weights of its shape, with random tokens and no question."
    compare_built_in smollm2-135m "$tokens"
fi

if [[ $device == cuda ]]; then
    status=0
    compare_built_in llama-3.1-8b 131072 || status=$?
    ((status == 2)) || exit $status
    say "trying a smaller model, since that one was refused."
    compare_built_in llama-3.2-1b 131072
fi
