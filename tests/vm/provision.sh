#!/bin/sh
# Turns a copy of the sandbox's root into the virtual machine's system. image.sh runs this inside
# that copy, at native speed, so that no boot under emulation has to create a database.
set -eu
[ -e /etc/slurm/confinement.conf ] || { echo "provision.sh runs only from image.sh" >&2; exit 2; }

ip link set lo up
ip address add 127.0.0.2/8 dev lo
hostname n1

useradd --create-home --shell /bin/bash alice
chown slurm: /etc/slurm/slurmdbd.conf
chmod 600 /etc/slurm/slurmdbd.conf
systemctl enable vm-guest
# Nothing needs these. Each slows the boot, or would take the only core at a random time.
systemctl --quiet mask getty.target modprobe@.service ldconfig.service systemd-logind.service \
    systemd-firstboot.service systemd-journal-catalog-update.service systemd-random-seed.service \
    systemd-sysusers.service systemd-tmpfiles-setup-dev-early.service systemd-update-done.service \
    dev-hugepages.mount dev-mqueue.mount proc-sys-fs-binfmt_misc.automount \
    sys-fs-fuse-connections.mount sys-kernel-debug.mount sys-kernel-tracing.mount \
    apt-daily.timer apt-daily-upgrade.timer dpkg-db-backup.timer fstrim.timer \
    systemd-tmpfiles-clean.timer systemd-logind-varlink.socket
rm /usr/lib/systemd/system-generators/*

retry() { timeout 120 sh -c "until $1 >/dev/null 2>&1; do sleep 0.2; done"; }
install -d -o mysql /run/mysqld
install -d -o munge /run/munge
install -d -o slurm /run/slurmdbd
mariadbd --user=mysql &
setpriv --reuid=munge --regid=munge --init-groups munged
retry 'mariadb-admin ping'
mariadb -e 'create database slurm_acct_db;
    grant all on slurm_acct_db.* to slurm@localhost identified via unix_socket'
setpriv --reuid=slurm --regid=slurm --init-groups slurmdbd
retry 'sacctmgr ping'
sacctmgr -i add cluster vm
sacctmgr -i add account physics
sacctmgr -i add user alice account=physics
sacctmgr -i shutdown
mariadb-admin shutdown
wait
