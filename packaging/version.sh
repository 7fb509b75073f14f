#!/bin/sh
# Prints a package's version, such as 0.1.0+slurm24.11: the plugin loads in that release only.
set -eu

project_version=$(sed -n 's/^version = "\(.*\)"$/\1/p' "$(dirname "$0")/../Cargo.toml")
slurm_version=$(printf '#include <slurm/slurm_version.h>\nSLURM_VERSION_NUMBER\n' |
    cc ${SLURM_INCLUDE:+"-I$SLURM_INCLUDE"} -E -P - | tail -n 1)
case $slurm_version in
0x*)
    printf '%s+slurm%d.%02d\n' "$project_version" \
        $((slurm_version >> 16)) $((slurm_version >> 8 & 255))
    ;;
*)
    echo "Cannot read slurm/slurm_version.h; set SLURM_INCLUDE." >&2
    exit 1
    ;;
esac
