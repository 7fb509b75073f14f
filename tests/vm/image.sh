#!/bin/sh
# Builds the virtual machine's disk and kernel, unless they are current, and prints their directory.
# The disk is the sandbox's forky root plus systemd, MariaDB's service and the files in guest/.
# The product is added at boot, so a new build needs no new image.
set -eu
PATH=$PATH:/usr/sbin:/sbin

source_directory=$(dirname "$(realpath "$0")")
root=$("$source_directory/../sandbox/root.sh" forky)
output_directory=$root.vm
recipe=$(cd "$source_directory" &&
    find image.sh provision.sh guest "$root/var/lib/dpkg/status" -type f -exec cksum {} + | sort | cksum)

is_current() { [ "$(cat "$output_directory/recipe" 2>/dev/null)" = "$recipe" ]; }

# Runs the script on standard input in the new root. The arguments are options for unshare.
run_in_root() {
    unshare "$@" --mount --pid --fork --kill-child --mount-proc=merged/proc chroot merged \
        env DEBIAN_FRONTEND=noninteractive LC_ALL=C TMPDIR=/tmp sh -ec "$(cat)" </dev/null
}

# Runs in a mount namespace of its own, so its mounts end with it.
build_image() {
    mkdir -p "$output_directory/scratch"
    mount -n -t tmpfs -o mode=755 vm "$output_directory/scratch"
    cd "$output_directory/scratch"
    mkdir upper work merged
    mount -n -t overlay -o "lowerdir=$root,upperdir=upper,workdir=work" vm merged

    # From the root's own package lists, so that versions match what the plugin is built against.
    # The cloud kernel has NVMe, ext4 and virtio-serial built in: it needs no initramfs or modules.
    run_in_root <<'END'
apt-get -qy install --no-install-recommends systemd-sysv dbus mariadb-server
cd /tmp
apt-get -q download $(apt-cache depends --recurse --important linux-image-cloud-amd64 |
    grep -E '^linux-(image|binary)-[0-9]')
for package in *.deb; do dpkg-deb --extract "$package" kernel; done
apt-get clean
END
    find merged/tmp/kernel -type f -name 'vmlinuz*' -exec cp {} "$output_directory/kernel" \;

    tar -c --owner=0 --group=0 --mode=a+rX,go-w -C "$source_directory/guest" . |
        tar -x --no-overwrite-dir -C merged
    run_in_root --net --uts <"$source_directory/provision.sh"
    rm -rf merged/tmp/* merged/run/* merged/var/lib/apt/lists merged/var/lib/sandbox-db

    rm -f "$output_directory/disk.raw"
    truncate --size=2049M "$output_directory/disk.raw"
    # The kernel numbers NVMe disks in no fixed order, so it finds the root by this label-id.
    printf 'label: dos\nlabel-id: 0x67707577\nstart=1MiB\n' | sfdisk -q "$output_directory/disk.raw"
    mke2fs -q -t ext4 -E offset=$((1024 * 1024)),nodiscard -d merged "$output_directory/disk.raw" 2G
    echo "$recipe" >"$output_directory/recipe"
}

if [ "${1:-}" = --in-namespace ]; then
    is_current || build_image >&2
    exit
fi
if ! is_current; then
    if [ "$(id -u)" -ne 0 ]; then
        exec sudo env GPUPOWER_ROOTS="$(dirname "$root")" "$0"
    fi
    umask 022
    mkdir -p "$output_directory"
    flock "$output_directory" unshare --mount "$0" --in-namespace
fi
echo "$output_directory"
