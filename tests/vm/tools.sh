#!/bin/sh
# Installs qemu, mke2fs and sfdisk on a Debian host that lacks them. None is a service.
set -eu
PATH=$PATH:/usr/sbin:/sbin

"$(dirname "$0")/../sandbox/tools.sh"
if { command -v qemu-system-x86_64 && command -v mke2fs && command -v sfdisk; } >/dev/null; then
    exit 0
fi
sudo=
[ "$(id -u)" -eq 0 ] || sudo=sudo
$sudo apt-get -q update
$sudo env DEBIAN_FRONTEND=noninteractive apt-get -qy install --no-install-recommends \
    qemu-system-x86 e2fsprogs fdisk
