#!/bin/bash
# Runs read-only checks on the first real GPU: no setter is called, and root is refused.
#
#   run.sh PREFIX BENCH [KIND:SECONDS...]
#
# PREFIX is an install of gpupower, BENCH the directory with the benchmarks' programs. With loads, it
# starts a Slurm of its own as this user, so it needs Slurm, munge and MariaDB installed, and nvcc.
# BASELINE_PREFIX, if set, is another install whose hooks are timed beside these.
set -eu
[ "$(id -u)" -ne 0 ] || { echo "run.sh: run this as an unprivileged user" >&2; exit 2; }
here=$(cd "$(dirname "$0")" && pwd) prefix=$1 bench=$2
shift 2
umask 022
work=$(mktemp -d)
trap 'jobs -p | xargs -r kill; wait; rm -rf "$work"' EXIT
cd "$work"
user=$(id -un) host=$(hostname -s)
export PATH=$prefix/bin:$PATH:/usr/sbin GPUPOWER_CONFIG=$work/gpupower.toml SLURMD_NODENAME=n1

for name in gpupower baseline; do
    printf 'mode = "measure"\nstate_dir = "%s"\n' "$work/$name-state" >"$name.toml"
done
echo "Name=gpu File=/dev/nvidia$(nvidia-smi -i 0 -q | awk '/Minor Number/ { print $NF }')" >gres.conf
printf 'PrologFlags=Alloc\nNodeName=n1 Gres=gpu:1\n' >bare.conf
nvidia-smi --query-gpu=name,driver_version --format=csv,noheader

echo "== contract: differences from the H200 recording that the simulator must match"
"$bench/hardware" contract | diff - "$here/h200-contract.txt" && echo none
echo "== speed"
SLURM_CONF=$work/bare.conf "$bench/hardware" speed "$prefix/lib/gpupower/gpupower-hook" \
    "${BASELINE_PREFIX:-$prefix}/lib/gpupower/gpupower-hook"
[ $# -gt 0 ] || exit 0

common="AuthInfo=socket=$work/munge
SlurmUser=$user"
cat >slurm.conf <<CONF
$common
ClusterName=hardware
SlurmctldHost=$host(127.0.0.1)
SlurmctldPort=36817
SlurmdPort=36818
SlurmdUser=$user
StateSaveLocation=$work/ctld
SlurmdSpoolDir=$work/spool
SlurmctldPidFile=$work/ctld.pid
SlurmdPidFile=$work/d.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SchedulerParameters=batch_sched_delay=0,sched_interval=1
GresTypes=gpu
PrologFlags=Alloc
Prolog=$work/write-timestamp
Epilog=$work/write-timestamp
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=127.0.0.1
AccountingStoragePort=36819
AccountingStoragePass=$work/munge
AccountingStorageTRES=gres/gpu
NodeName=n1 NodeAddr=127.0.0.1 CPUs=1 Gres=gpu:1
PartitionName=gpu Nodes=n1 Default=YES
CONF
cat >slurmdbd.conf <<CONF
$common
DbdHost=localhost
DbdPort=36819
PidFile=$work/dbd.pid
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
StoragePort=33306
CONF
chmod 600 slurmdbd.conf
# No cgroups. 22.05 cannot disable them, but does not use version 1 unless a plugin needs it.
case $(slurmd -V) in *" 22."* | *" 23."*) cgroup=cgroup/v1 ;; *) cgroup=disabled ;; esac
echo "CgroupPlugin=$cgroup" >cgroup.conf
echo "required $prefix/lib/gpupower/spank_gpupower.so config=$GPUPOWER_CONFIG" >plugstack.conf
# shellcheck disable=SC2016
printf '#!/bin/sh\n/bin/date +%%s.%%N >%s/$SLURM_SCRIPT_CONTEXT-$SLURM_JOB_ID\n' "$work" >write-timestamp
chmod 755 write-timestamp .
export SLURM_CONF=$work/slurm.conf

wait_until() {
    for _ in $(seq 150); do "$@" >/dev/null 2>&1 && return; sleep 0.2; done
    tail -n 20 ./*.log >&2
    return 1
}
is_listening() { (: <"/dev/tcp/127.0.0.1/$1"); }
is_idle() { [ "$(sinfo -h -o %T)" = idle ]; }
mkdir db ctld spool
(umask 077 && head -c 128 /dev/urandom >key)
munged -F -f --key-file=key --socket="$work/munge" --pid-file=munge.pid --seed-file=seed >munge.log 2>&1 &
mariadbd --no-defaults --datadir="$work/db" --socket="$work/db.sock" --port=33306 \
    --bind-address=127.0.0.1 --skip-grant-tables >db.log 2>&1 &
nvcc -O2 -arch=native -o load "$here/load.cu"
wait_until is_listening 33306
slurmdbd -D >dbd.log 2>&1 &
wait_until is_listening 36819
slurmctld -D >ctld.log 2>&1 &
slurmd -D -N n1 >d.log 2>&1 &
wait_until is_idle

echo "== beside nvidia-smi"
"$bench/hardware" readings
echo "== energy, through sbatch and sacct"
"$bench/hardware" energy "$@" || { tail -n 20 ./*.log ./*.out; exit 1; }
cat job-1.out
gpupower job 1
