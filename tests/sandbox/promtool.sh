#!/bin/sh
# Unpacks Debian's promtool into DIRECTORY, unless it is there, and prints its path. The package is
# not installed, since that would start a Prometheus server.
#
#   promtool.sh DIRECTORY
set -eu

directory=${1:?usage: promtool.sh DIRECTORY}
tool=$directory/promtool

unpack_promtool() {
    # From Debian 13 on it has a package of its own.
    apt-get -q download promtool 2>/dev/null || apt-get -q download prometheus || return
    dpkg-deb --fsys-tarfile ./*.deb | tar -x ./usr/bin/promtool
}

if [ ! -x "$tool" ]; then
    mkdir -p "$directory"
    work=$(mktemp -d "$directory/unpack.XXXXXX")
    trap 'rm -rf "$work"' EXIT
    (
        cd "$work"
        unpack_promtool || {
            # A fresh image has no package lists.
            if [ "$(id -u)" -eq 0 ]; then apt-get -q update; else sudo apt-get -q update; fi
            unpack_promtool
        }
    ) >&2
    mv "$work/usr/bin/promtool" "$tool"
fi
echo "$tool"
