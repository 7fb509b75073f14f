# shellcheck shell=sh
# Every task of a step runs this, with a batch script's command line in "$@". Task 0 runs the script.
# The other tasks keep the step, and with it the profile and the meter, alive on their nodes.
# srun's standard output is piped to its standard input, so a line written here reaches every task.
if [ "$SLURM_PROCID" != 0 ]; then
    trap '' TERM
    exec grep -q gpupower-script-done
fi
# Ending this step would SIGKILL the script's sruns and leave their steps running. They get SIGTERM
# and time to cancel their steps first.
trap 'sleep 2' TERM
exec 3<&0
{ grep -q gpupower-script-stop && kill -TERM 0; } <&3 >/dev/null 2>&1 &
"$@" </dev/null >&2 3<&-
status=$?
echo gpupower-script-done
exit "$status"
