#!/bin/bash
# Runs a command in a temporary overlay of a root, isolated from the host's processes, network and
# devices. Everything ends when the command does, or when the pipe KEEPALIVE_PIPE has no writer left.
#
#   enter.sh KEEPALIVE_PIPE ROOT STAGE SIM WORKDIR [READ-ONLY-DIRECTORY...] -- [NAME=VALUE...] COMMAND...
#
# Needs root, and iproute2 on the host.
set -eu
PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
umask 022

if [ $$ -ne 1 ]; then
    exec 9<"$1"
    exec unshare --mount --pid --net --uts --ipc --fork --kill-child bash "$0" "$@"
fi
root=$2 stage=$3 sim=$4 workdir=$5
shift 5

# From here on this shell is PID 1: it reaps orphans, and its exit ends every other process.
# In a new PID namespace, -1 means the sandbox's processes and no others.
(
    read -r -u 9 || true
    while :; do
        kill -KILL -1 || true
        sleep 0.1
    done
) >/dev/null 2>&1 &
disown
exec 9<&-

mount_point=$root.mnt
new=$mount_point/merged
mkdir -p "$mount_point"
mount -n -t tmpfs -o mode=755 sandbox "$mount_point"
mkdir "$mount_point/upper" "$mount_point/work" "$new"
mount -n -t overlay -o "nodev,lowerdir=$root,upperdir=$mount_point/upper,workdir=$mount_point/work" sandbox "$new"

[ ! -d "$stage" ] || cp -R "$stage/." "$new/"
cp "$sim/libnvidia-ml.so.1" "$new/usr/lib/"
ln -s libnvidia-ml.so.1 "$new/usr/lib/libnvidia-ml.so" # Slurm probes for this name.
cp "$sim/gpu-load" "$new/usr/local/bin/"
chown -R 0:0 "$new/usr/local"
chmod -R a+rX,go-w,g-s "$new/usr/local"

mount_tmpfs() { mount -n -t tmpfs -o "nodev,mode=${2:-755}" sandbox "$new$1"; }
mount_tmpfs /tmp 1777
mount_tmpfs /run
mount -n -t proc proc "$new/proc"
mount -n -t sysfs -o ro sysfs "$new/sys"
# Hides the host's GPUs and power sensors, if it has any.
for path in /proc/driver /sys/bus/pci/drivers /sys/module /sys/fs/cgroup /sys/class /sys/cray; do
    [ ! -d "$new$path" ] || mount_tmpfs "$path"
done

# On a nodev mount a device file can be stat-ed but not opened, so no real GPU is accessible.
mount_tmpfs /dev
for name in null zero full random urandom tty fuse; do
    [ -e "/dev/$name" ] || continue
    : >"$new/dev/$name"
    mount -n --bind "/dev/$name" "$new/dev/$name"
done
mkdir "$new/dev/pts"
mkdir -m 1777 "$new/dev/shm"
mount -n -t devpts -o newinstance,ptmxmode=666,mode=620 devpts "$new/dev/pts"
ln -s pts/ptmx /proc/self/fd "$new/dev/"
ln -s fd/0 "$new/dev/stdin"
ln -s fd/1 "$new/dev/stdout"
ln -s fd/2 "$new/dev/stderr"

while [ "$1" != -- ]; do
    if [ -d "$1" ]; then
        mkdir -p "$new$1"
        mount -n --bind -o ro,nodev "$1" "$new$1"
    fi
    shift
done
shift

# With no address but 127.0.0.1, AI_ADDRCONFIG makes every name look-up fail.
printf 'link set lo up\naddress add 127.0.0.2/8 dev lo\n' | ip -batch -
echo login >/proc/sys/kernel/hostname

cd "$new"
mkdir .host
pivot_root . .host
hash -r
umount -n -l /.host
rmdir /.host
: >/run/gpupower-sandbox
cd "$workdir" 2>/dev/null || cd /

status=0
env -i PATH="$PATH" HOME=/root "$@" || status=$?
exit "$status"
