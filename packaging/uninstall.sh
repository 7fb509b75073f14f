#!/bin/sh
# Removes what install.sh installed. /etc/gpupower and the spool stay.
#
#   uninstall.sh DESTDIR PREFIX
set -eu

destination=$1${2%/}
if [ -z "$1" ] && [ -x "$destination/lib/gpupower/deactivate" ]; then
    "$destination/lib/gpupower/deactivate" --removing
fi

cd "$destination/"
rm -f bin/gpupower lib/gpupower/gpupower-hook lib/gpupower/spank_gpupower.so \
    lib/systemd/system/gpupower-budget.service \
    lib/gpupower/deactivate lib/systemd/system/gpupower-restore.service \
    lib/systemd/system/gpupower-restore.timer share/gpupower/gpupower.toml \
    share/gpupower/profiles.toml share/gpupower/plugstack.conf share/gpupower/grafana.json \
    share/gpupower/job_submit.lua \
    share/man/man1/gpupower.1 share/man/man1/gpupower-*.1 share/man/man5/gpupower.toml.5 \
    share/doc/gpupower/LICENSE share/bash-completion/completions/gpupower \
    share/zsh/site-functions/_gpupower share/fish/vendor_completions.d/gpupower.fish
for directory in lib/gpupower share/gpupower share/doc/gpupower; do
    [ ! -d "$directory" ] || rmdir --ignore-fail-on-non-empty "$directory"
done
