#!/bin/sh
# Builds a released commit from git history for one sandbox suite, unless that build exists, and
# prints the directory in which it is staged.
#
#   stage-release.sh COMMIT bookworm|trixie|forky
set -eu

commit=${1:?usage: stage-release.sh COMMIT SUITE}
suite=${2:?usage: stage-release.sh COMMIT SUITE}
cd "$(dirname "$0")/../.."
target=$(realpath -m "${CARGO_TARGET_DIR:-target}")
build_directory=$target/released/$commit
stage=$build_directory/stage/$suite

if [ ! -f "$stage/usr/local/lib/gpupower/spank_gpupower.so" ]; then
    git cat-file -e "$commit^{commit}" || {
        echo "stage-release.sh: commit $commit is not in this clone; run git fetch --unshallow" >&2
        exit 1
    }
    root=$(tests/sandbox/root.sh "$suite")
    tests/sandbox/seed-target.sh "$target/debug" "$build_directory/target/debug"
    mkdir -p "$build_directory/source"
    git archive "$commit" | tar -x --touch -C "$build_directory/source"
    CARGO_TARGET_DIR=$build_directory/target CARGO_INCREMENTAL=0 \
        make -C "$build_directory/source" build PROFILE=dev \
        SLURM_INCLUDE="$root/usr/include" BUILT="$stage/usr/local" >&2
fi
echo "$stage"
