#!/bin/sh
# Makes the Debian root that a sandbox runs in, unless it exists, and prints its path.
#
#   root.sh bookworm|trixie|forky      (Slurm 22.05, 24.11, 26.05)
#
# GPUPOWER_ROOTS moves the roots; GPUPOWER_MIRROR replaces debootstrap's default mirror.
set -eu

suite=${1:?usage: root.sh bookworm|trixie|forky}
roots=${GPUPOWER_ROOTS:-/var/cache/gpupower-roots}
mirror=${GPUPOWER_MIRROR:-}
root=$roots/$suite
stamp=$root/.gpupower-root
packages="slurmd slurmctld slurmdbd slurm-client libslurm-dev munge mariadb-server-core
    mariadb-client-core procps tzdata strace iproute2 python3"
# Increment this to rebuild existing roots. A package added above is installed without a rebuild.
root_version=1

case $suite in
bookworm | trixie) script=$suite ;;
forky) script=sid ;; # Older debootstraps have no script of that name.
*)
    echo "root.sh: unknown suite '$suite'; use bookworm, trixie or forky" >&2
    exit 2
    ;;
esac

is_current() { [ "$(cat "$stamp" 2>/dev/null)" = "$root_version" ]; }

has_rocm_tools() { [ -d "$root/opt/rocm-tools" ]; }

has_packages() {
    for package in $packages; do
        [ -e "$root/var/lib/dpkg/info/$package.list" ] ||
            ls "$root/var/lib/dpkg/info/$package":*.list >/dev/null 2>&1 || return 1
    done
}

run_in_root() {
    # The mount of /proc ends with the namespace, also on failure.
    unshare --mount --pid --fork --kill-child --mount-proc="$root/proc" \
        chroot "$root" env DEBIAN_FRONTEND=noninteractive LC_ALL=C TMPDIR=/tmp "$@"
}

install_packages() {
    # shellcheck disable=SC2086
    run_in_root apt-get -qy -o Dpkg::Options::=--force-unsafe-io install \
        --no-install-recommends --no-upgrade $packages
}

# Unpacked, not installed: its dependency would bring in NVIDIA's real library.
unpack_nvml_plugin() {
    run_in_root sh -ec 'cd /tmp
        apt-get -q download slurm-wlm-nvml-plugin
        dpkg-deb --fsys-tarfile slurm-wlm-nvml-plugin_*.deb | tar -x --keep-directory-symlink -C /
        rm slurm-wlm-nvml-plugin_*.deb
        apt-get clean'
}

# Unpacked aside with the dependencies that the root lacks, so that no existing file changes and
# only a test that copies them into its own overlay sees them.
unpack_rocm_tools() {
    tools="slurm-wlm-rsmi-plugin"
    # Earlier releases of amd-smi know few gpu_metrics layouts.
    [ "$suite" != forky ] || tools="$tools amd-smi"
    # shellcheck disable=SC2016,SC2086
    run_in_root sh -ec 'rm -rf /opt/unpack
        mkdir -p /opt/unpack/partial
        apt-get -qy -o Dir::Cache::archives=/opt/unpack -o APT::Sandbox::User=root \
            install --download-only --no-install-recommends "$@"
        for package in /opt/unpack/*.deb; do dpkg-deb -x "$package" /opt/unpack/files; done
        mv /opt/unpack/files /opt/rocm-tools
        rm -r /opt/unpack' sh $tools
}

create_root() {
    rm -rf --one-file-system "$root"
    debootstrap --variant=minbase --components=main,contrib "$suite" "$root" "$mirror" "$script"
    printf '#!/bin/sh\nexit 101\n' >"$root/usr/sbin/policy-rc.d"
    chmod 755 "$root/usr/sbin/policy-rc.d"
    # From the package lists that debootstrap has just fetched and verified.
    install_packages
    # Debian has no build of that plugin for 26.05.
    [ "$suite" = forky ] || unpack_nvml_plugin

    # An empty database, which each sandbox copies: far cheaper than making one per test.
    run_in_root sh -ec 'rm -rf /var/lib/sandbox-db
        mariadb-install-db --no-defaults --user=root --datadir=/var/lib/sandbox-db --force \
            --skip-test-db --innodb-log-file-size=4M --innodb-undo-tablespaces=0 >/dev/null'
    echo "$root_version" >"$stamp"
}

if ! is_current || ! has_packages || ! has_rocm_tools; then
    if [ "$(id -u)" -ne 0 ]; then
        exec sudo env GPUPOWER_ROOTS="$roots" GPUPOWER_MIRROR="$mirror" "$0" "$suite"
    fi
    umask 022
    mkdir -p "$roots"
    exec 9>"$roots/$suite.lock"
    flock 9
    is_current || create_root >&2
    has_packages || install_packages >&2
    has_rocm_tools || unpack_rocm_tools >&2
fi
echo "$root"
