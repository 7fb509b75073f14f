#!/bin/sh
# Installs built programs and their files. Nothing outside DESTDIR/PREFIX is changed.
#
#   install.sh BUILT DESTDIR PREFIX
set -eu
umask 022

script_directory=$(dirname "$0")
built=$1 prefix=${3%/}
destination=$2$prefix

# plugstack.conf has no quoting, and units have their own.
case $3 in
*[!A-Za-z0-9/._+@:,=~-]* | [!/]* | '')
    echo "PREFIX must start with / and hold only letters, digits and /._+@:,=~-" >&2
    exit 2
    ;;
esac

# Replaces the file atomically, since a job may start at any moment of an upgrade.
install_file() {
    install -D -m "$1" "$2" "$destination/$3.new"
    mv -f "$destination/$3.new" "$destination/$3"
}

install_template() {
    sed "s|@PREFIX@|$prefix|g" "$script_directory/$2" | install_file "$1" /dev/stdin "$3"
}

install_file 755 "$built/bin/gpupower" bin/gpupower
install_file 755 "$built/lib/gpupower/gpupower-hook" lib/gpupower/gpupower-hook
install_file 644 "$built/lib/gpupower/spank_gpupower.so" lib/gpupower/spank_gpupower.so
install_template 755 deactivate.sh lib/gpupower/deactivate
for unit in gpupower-budget.service gpupower-restore.service gpupower-restore.timer; do
    install_template 644 "$unit" "lib/systemd/system/$unit"
done
for file in gpupower.toml profiles.toml plugstack.conf grafana.json job_submit.lua; do
    [ ! -e "$script_directory/$file" ] || install_template 644 "$file" "share/gpupower/$file"
done
install_template 644 gpupower.toml.5 share/man/man5/gpupower.toml.5
install_file 644 "$script_directory/../LICENSE" share/doc/gpupower/LICENSE
"$built/bin/gpupower" generate "$destination/share"

[ -n "$2" ] || cat <<END
Installed under $prefix, and not yet active. To activate it, add this line to Slurm's
plugstack.conf on the submit hosts and the GPU nodes, restart slurmd, and run gpupower check:

    $(grep -v '^#' "$destination/share/gpupower/plugstack.conf")
END
