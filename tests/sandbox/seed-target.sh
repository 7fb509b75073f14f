#!/bin/sh
# Creates the profile directory DESTINATION of a second cargo target directory, unless it exists,
# with the dependencies that are already built in SOURCE.
#
#   seed-target.sh SOURCE DESTINATION
#
# A second checkout cannot share a target directory: cargo would take one checkout's crates for
# the other's. Its sources must be newer than the files in SOURCE, so that cargo rebuilds them.
set -eu

[ -d "$1" ] && [ ! -d "$2" ] || exit 0
mkdir -p "$2"
destination=$(realpath "$2")
cd "$1"
cp -a .fingerprint build "$destination/"
cp -a --parents deps/*.rlib deps/*.rmeta deps/*.so deps/*.d "$destination/"
