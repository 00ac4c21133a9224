#!/usr/bin/env bash
# Usage: BUNDLE/enter.sh COMMAND...
# Runs a command with the bundle's ringfill and mpirun on PATH, and with RINGFILL_BUILD set as if they were a build's.
# Each program is started by a wrapper that names its libraries, so the host's Python and shell never see those.
set -euo pipefail
shopt -s nullglob

bundle=$(realpath "$(dirname "${BASH_SOURCE[0]}")")
die() { echo "enter.sh: $*" >&2 && exit 1; }
[[ -d $bundle/programs ]] || die "this copy is not in a bundle. tests/gpu/bundle.sh makes one."
(($# > 0)) || die "give a command, as in: $0 mpirun -np 2 ringfill --help"
[[ $bundle != *[:\;]* ]] || die "the loader cannot search a path that holds ':' or ';'. Move $bundle."

stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT
mkdir -p "$stage"/{bin,tests/bin,lib}
for packed in "$bundle"/lib/*.gz; do gzip -dc "$packed" >"$stage/lib/$(basename "$packed" .gz)"; done
ln -s "$bundle"/programs/lib/* "$stage/lib" # for the Python package
libraries=$stage/lib:$bundle/lib

# Prints what the host's loader cannot find for the bundle: libraries, and versions of their symbols.
lacking() {
    LD_LIBRARY_PATH=$libraries${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH} \
        ldd "$bundle"/programs/{bin,tests/bin}/* "$bundle"/lib/{openmpi,pmix}/* 2>&1 | grep 'not found' || true
}

# A host may have CUDA's libraries only in a toolkit that the loader does not know, or only in PyTorch's wheels.
cuda_folders=({"${NCCL_ROOT:-/usr}","${CUDA_HOME:-/usr/local/cuda}"}/lib{64,})
while read -r site; do
    cuda_folders+=("$site"/nvidia/*/lib)
done < <(python3 -c 'import sys; print(*filter(None, sys.path), sep="\n")')
for library in $(lacking | awk '$1 ~ /^lib(cu|nccl|nv)/ { print $1 }' | sort -u); do
    for folder in "${cuda_folders[@]}"; do
        [[ -f $folder/$library ]] && libraries+=:$folder && continue 2
    done
    die "this host has no $library: the loader, CUDA_HOME, NCCL_ROOT and python3's packages all lack it." \
        "Put its folder on LD_LIBRARY_PATH, or make the bundle with the major version of CUDA that this host has."
done

# shellcheck disable=SC2016 # The wrapper expands it.
inherited='${LD_LIBRARY_PATH:+":$LD_LIBRARY_PATH"}'
if [[ -z $(lacking) ]]; then
    start="LD_LIBRARY_PATH=$(printf %q "$libraries")$inherited exec"
else
    start="exec $(printf '%q --library-path %q' "$bundle"/lib/runtime/ld-linux* "$bundle/lib/runtime:$libraries")$inherited"
fi
for program in "$bundle"/programs/{bin,tests/bin}/*; do
    printf '#!%s\n%s %q "$@"\n' "$BASH" "$start" "$program" >"$stage/${program#"$bundle"/programs/}"
done
chmod +x "$stage"/{bin,tests/bin}/*

# Open MPI reads nothing of the host's: no plug-in, no setting and no allocation. It runs on this host alone.
unset "${!OMPI_@}" "${!OPAL_@}" "${!PMIX_@}" "${!PRTE_@}"
export {OPAL,PMIX,PRTE}_SYSCONFDIR="$stage" {OPAL,PRTE}_BINDIR="$stage/bin" OMPI_PRTERUN=$stage/bin/prterun
export OPAL_PKGDATADIR=$bundle/share/openmpi PMIX_PKGDATADIR=$bundle/share/pmix PRTE_PKGDATADIR=$bundle/share/prte
export OMPI_MCA_mca_base_component_path=$bundle/lib/openmpi PMIX_PKGLIBDIR=$bundle/lib/pmix
export OMPI_MCA_plm=isolated OMPI_MCA_ess_singleton_isolated=1 OMPI_MCA_pml=ob1
export OMPI_MCA_btl_vader_single_copy_mechanism=none # containers often forbid it
export HWLOC_PLUGINS_PATH=$stage/lib/hwloc
# shellcheck source=launch/local_mpi.sh
source "$bundle/launch/local_mpi.sh"

RINGFILL_BUILD=$stage PATH=$stage/bin:$PATH "$@"
