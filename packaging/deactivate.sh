#!/bin/bash
# Deactivates gpupower on this machine before its files are removed: disables it in Slurm's
# configuration, stops the timer and the agent, and restores every GPU. The spool is kept.
#
# With --removing, the caller deletes the files at once, so a plugstack line loads nothing after it.
# It fails if removal would break jobs or leave a GPU changed. GPUPOWER_FORCE=1 overrides that.
set -u
shopt -s nullglob

prefix=@PREFIX@
plugin=$prefix/lib/gpupower/spank_gpupower.so
hook=$prefix/lib/gpupower/gpupower-hook
snippet=$prefix/share/gpupower/plugstack.conf
removal_marker='# gpupower was removed:'
links=() lines=() config=() blocked='' conf_directory=''
is_removing=$([ "${1:-}" != --removing ] || echo 1)

log_message() { echo "gpupower: $*" >&2; }

report_blocker() {
    log_message "$@"
    blocked=1
}

exit_if_blocked() {
    [ -n "$blocked" ] && [ -z "${GPUPOWER_FORCE:-}" ] || return 0
    log_message "not removed. Fix that and try again, or set GPUPOWER_FORCE=1."
    exit 1
}

# Not a file that other nodes share, nor a configless node's copy of the controller's.
is_local_and_writable() {
    [ -w "$1" ] && [[ $1 != /run/slurm/conf/* ]] && stat -f -c %T "$1" |
        grep -qxE 'ext2/ext3|xfs|btrfs|zfs|f2fs|tmpfs|ramfs|overlayfs'
}

resolve_path() { [[ $1 == /* ]] && echo "$1" || echo "$conf_directory/$1"; }

# Prints slurm.conf with its includes and without comments.
print_flattened_conf() {
    local word rest
    [ -r "$1" ] && [ "$2" -lt 16 ] || return 0
    while read -r word rest; do
        if [ "${word,,}" = include ]; then
            print_flattened_conf "$(resolve_path "$rest")" $(($2 + 1))
        else
            echo "$word $rest"
        fi
    done < <(sed 's/#.*//; s/\r$//' "$1" && echo)
}

get_conf_values() { sed -nE "s/^(.*\s)?($1)\s*=\s*\"?([^\" ]+).*/\3/Ip" <<<"$conf_text"; }

# The second argument is the depth of includes.
scan_plugstack() {
    local file=$1 number=0 word path args arg included
    [ -f "$file" ] && [ "$2" -lt 16 ] || return 0
    if [ "$file" -ef "$snippet" ]; then
        if [ -L "$file" ] && is_local_and_writable "${file%/*}"; then
            links+=("$file")
        else
            log_message "$file is removed with gpupower; remove what includes it"
        fi
        return
    fi
    # A second attempt finds the line commented out, and still needs its config=.
    arg=$(sed -nE "s|^$removal_marker.*\sconfig=(\S+).*|\1|p" "$file" | tail -n 1)
    [ -z "$arg" ] || [ ${#lines[@]} -gt 0 ] || config=(--config "$arg")
    while read -r word path args; do
        number=$((number + 1))
        if [ "${word,,}" = include ]; then
            while read -r included; do
                scan_plugstack "$included" $(($2 + 1))
            done < <(compgen -G "$(resolve_path "$path")")
        elif [ "$path" -ef "$plugin" ] || [ "$path" = "${plugin##*/}" ]; then
            config=()
            for arg in $args; do
                [[ $arg != config=* ]] || config=(--config "${arg#config=}")
            done
            if is_local_and_writable "$file"; then
                lines+=("$number:$file")
            elif [ -z "$is_removing" ]; then
                report_blocker "$file:$number is shared or read-only, so jobs would change GPUs" \
                    "again; remove that line where it is kept, and run scontrol reconfigure"
            elif [ "${word,,}" = optional ]; then
                log_message "$file:$number is shared or read-only;" \
                    "remove that line where it is kept"
            else
                report_blocker "$file:$number is shared or read-only, and without the plugin no" \
                    "job would start; remove that line where it is kept, or make it optional"
            fi
        fi
    done < <(sed 's/#.*//; s/\r$//' "$file" && echo)
}

# slurmd keeps these paths in memory and drains the node when one fails, so editing slurm.conf
# here would not help. Only a link in a directory that a glob pattern names can be removed.
scan_script_pattern() {
    local file
    while read -r file; do
        if [ ! "$file" -ef "$hook" ]; then
            ! grep -qsI gpupower-hook "$file" ||
                log_message "$file names gpupower-hook; remove that call"
        elif [[ $1 == *[*?]* ]] && [ -L "$file" ] && is_local_and_writable "${file%/*}"; then
            links+=("$file")
        else
            report_blocker "Prolog= or Epilog= runs $file, and without it the node would drain;" \
                "remove it from $conf and run scontrol reconfigure"
        fi
    done < <(compgen -G "$1")
}

# slurmd's own, which the plugin has noted in the default state directory.
registered_conf=$(sed -nE 's/.*"conf": ?"([^"]+)".*/\1/p' /var/lib/gpupower/slurmd.json 2>/dev/null)

for conf in "${SLURM_CONF:-}" "$registered_conf" /etc/slurm/slurm.conf /usr/local/etc/slurm.conf \
    /run/slurm/conf/slurm.conf; do
    [ -f "$conf" ] || continue
    conf_directory=$(dirname "$conf")
    conf_text=$(print_flattened_conf "$conf" 0)
    stack=$(get_conf_values PlugStackConfig | tail -n 1)
    scan_plugstack "$(resolve_path "${stack:-plugstack.conf}")" 0
    while read -r pattern; do
        scan_script_pattern "$pattern"
    done < <(get_conf_values 'Prolog|Epilog')
    break
done
if [ -z "$conf_directory" ] && grep -qsx slurmd /proc/[0-9]*/comm /dev/null; then
    report_blocker "slurmd is running, but its slurm.conf was not found; set SLURM_CONF"
fi
exit_if_blocked

for link in "${links[@]}"; do
    if rm -f "$link"; then
        log_message "removed the link $link"
    else
        report_blocker "cannot remove the link $link"
    fi
done
for line in "${lines[@]}"; do
    if sed -i --follow-symlinks "${line%%:*}s/^/$removal_marker /" "${line#*:}"; then
        log_message "commented out line ${line%%:*} of ${line#*:}"
    else
        report_blocker "${line#*:} still loads the plugin"
    fi
done

# Only root can have changed a GPU or started the timer or the agent.
if [ "$(id -u)" -eq 0 ]; then
    # Both stop before the restore, or they would apply a window's limit again.
    if systemctl cat gpupower-restore.service 2>/dev/null | grep -qF "=$prefix/bin/gpupower "; then
        systemctl disable --now gpupower-restore.timer
        systemctl stop gpupower-restore.service
        systemctl disable --now gpupower-budget.service
    fi
    "$hook" "${config[@]}" agent --stop || report_blocker "the agent is still running"
    "$prefix/bin/gpupower" "${config[@]}" restore --all ||
        report_blocker "a GPU may still be changed"
fi
exit_if_blocked
