#!/bin/sh
# Installs what building and the sandbox need on a Debian host. None of it is a service, and
# nothing that the host already has is touched.
#
#   tools.sh [--tests]      (--tests adds what only the lints and tests need)
set -eu

PATH=$PATH:/usr/sbin:/sbin
missing=
require_command() { command -v "$1" >/dev/null || missing="$missing $2"; }
require_command cc build-essential
require_command debootstrap debootstrap
require_command ip iproute2
if [ "${1:-}" = --tests ]; then
    require_command chromium chromium
    require_command rpmbuild rpm
    require_command shellcheck shellcheck
    python3 -c 'import ensurepip' 2>/dev/null || missing="$missing python3-venv"
fi
ls /usr/lib/llvm-*/lib/libclang.so >/dev/null 2>&1 || missing="$missing libclang-dev"
# For plain cargo commands. A host with its own Slurm installation gets no second set of headers.
[ -e /usr/include/slurm/spank.h ] || command -v sbatch >/dev/null || missing="$missing libslurm-dev"
[ -n "$missing" ] || exit 0

sudo=
[ "$(id -u)" -eq 0 ] || sudo=sudo
$sudo apt-get -q update
# shellcheck disable=SC2086
$sudo env DEBIAN_FRONTEND=noninteractive apt-get -qy install --no-install-recommends $missing
