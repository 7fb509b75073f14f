#!/bin/sh
# After a failed build, names what the machine lacks. It installs nothing.
#
#   missing.sh [SLURM_INCLUDE]
set -u

report_missing() { echo "Missing: $1. Debian and Ubuntu: apt install $2; RHEL and SUSE: $3." >&2; }

command -v cc >/dev/null || report_missing "a C compiler" build-essential gcc
if [ ! -e "${1:-/usr/include}/slurm/spank.h" ] &&
    ! echo '#include <slurm/spank.h>' | cc -E - >/dev/null 2>&1; then
    report_missing "slurm/spank.h" libslurm-dev slurm-devel
    echo "For a Slurm of your own, set SLURM_INCLUDE to the directory that contains slurm/." >&2
fi
find "${LIBCLANG_PATH:-/usr/lib}" /usr/lib64 -maxdepth 3 -name 'libclang*.so*' 2>/dev/null |
    grep -q . || report_missing libclang libclang-dev clang-devel
