#!/bin/sh
# Builds the packages and installs a fresh clone, checks their files, then runs installed.rs on
# them. Run by `make test-packages`; arguments select tests. The clone has committed work only.
set -eu

cd "$(dirname "$0")/../.."
target=$(realpath -m "${CARGO_TARGET_DIR:-target}")
output_dir=$target/packages/$SUITE
include=$(tests/sandbox/root.sh "$SUITE")/usr/include
temp_dir=$(mktemp -d)
trap 'rm -rf "$temp_dir"' EXIT
rm -rf "$output_dir"

exit_with_error() {
    echo "test-packages: $*" >&2
    exit 1
}

run_make() { make -s --no-print-directory PROFILE="$PROFILE" SLURM_INCLUDE="$include" "$@"; }

# As under sudo: no cargo.
make_without_cargo() {
    run_make CARGO=false BUILT="$output_dir/built" DIST="$output_dir" "$@"
}

tests/sandbox/stage-sim.sh
run_make build BUILT="$output_dir/built"
make_without_cargo deb REVISION=1
make_without_cargo deb REVISION=2

make_without_cargo install DESTDIR="$temp_dir/staged" PREFIX=/usr
[ "$(ls "$temp_dir/staged")" = usr ] ||
    exit_with_error "make install wrote outside the prefix"
! grep -rIl -e "$temp_dir" -e @PREFIX@ "$temp_dir/staged" ||
    exit_with_error "a file has the wrong prefix"
(cd "$temp_dir/staged" && find . -type f | cut -c 2- | sort) >"$temp_dir/files"
bash -n "$temp_dir/staged/usr/share/bash-completion/completions/gpupower"
grep -q 'gpupower restore' "$temp_dir/staged/usr/share/man/man1/gpupower-restore.1"
make_without_cargo uninstall DESTDIR="$temp_dir/staged" PREFIX=/usr
! find "$temp_dir/staged" -type f | grep . || exit_with_error "make uninstall left these files"

make_without_cargo rpm
query_rpm() { rpm --dbpath "$temp_dir/db" -qp "$@" "$output_dir"/*.rpm; }
query_rpm --qf '%{VERSION}' | grep -qxF "$(SLURM_INCLUDE=$include packaging/version.sh)"
query_rpm --scripts | grep -q 'ne 0 .*/usr/lib/gpupower/deactivate'
[ "$(query_rpm --qf '[%{FILEFLAGS:fflags} %{FILENAMES}\n]' | grep -c '^cn /etc/gpupower/')" = 2 ]
query_rpm -l | sed 's/\.gz$//' | sort | comm -13 - "$temp_dir/files" | grep . &&
    exit_with_error "the rpm lacks these files"

# The packages above have the optimised programs. The clone only shows that nothing is uncommitted.
clone_target=$target/packages/clone-target
tests/sandbox/seed-target.sh "$target/debug" "$clone_target/debug"
git clone -q "file://$PWD" "$temp_dir/clone"
prefix=$temp_dir/prefix
CARGO_TARGET_DIR=$clone_target CARGO_INCREMENTAL=0 \
    run_make -C "$temp_dir/clone" install PREFIX="$prefix" PROFILE=dev
tar -C "$prefix" -cf "$output_dir/prefix.tar" .
if command -v systemd-analyze >/dev/null; then
    systemd-analyze verify --man=no "$prefix"/lib/systemd/system/*
fi

GPUPOWER_SUITE=$SUITE GPUPOWER_STAGE=$output_dir/nothing GPUPOWER_PACKAGES=$output_dir \
    GPUPOWER_PREFIX=$prefix \
    "$CARGO" test -p gpupower-package-tests -- --include-ignored --test-threads="$TEST_THREADS" "$@"
