#!/bin/sh
# Packs the programs in BUILT as DIST/gpupower-VERSION-REVISION.ARCH.rpm. Run by `make rpm`.
set -eu

command -v rpmbuild >/dev/null || {
    echo "Missing: rpmbuild. Debian and Ubuntu: apt install rpm; RHEL and SUSE: rpm-build." >&2
    exit 1
}
script_directory=$(realpath "$(dirname "$0")")
version=$("$script_directory/version.sh")
build_root=$(mktemp -d)
trap 'rm -rf "$build_root"' EXIT

rpmbuild -bb --quiet --define "_topdir $build_root" --define "_dbpath $build_root/db" \
    --define "package_version $version" --define "revision $REVISION" \
    --define "packaging $script_directory" --define "built $(realpath "$BUILT")" \
    "$script_directory/gpupower.spec"
mkdir -p "$DIST"
cp -v "$build_root"/RPMS/*/*.rpm "$DIST/"
