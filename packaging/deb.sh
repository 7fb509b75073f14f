#!/bin/sh
# Packs the programs in BUILT as DIST/gpupower_VERSION-REVISION_ARCH.deb. Run by `make deb`.
set -eu
umask 022

script_directory=$(dirname "$0")
version=$("$script_directory/version.sh")-$REVISION
arch=$(dpkg --print-architecture)
package_root=$(mktemp -d)
trap 'rm -rf "$package_root"' EXIT
chmod 755 "$package_root"

"$script_directory/install.sh" "$BUILT" "$package_root" /usr
share=$package_root/usr/share
install -D -m 644 -t "$package_root/etc/gpupower" "$share"/gpupower/*.toml
mv "$share/zsh/site-functions" "$share/zsh/vendor-completions"
mv "$share/doc/gpupower/LICENSE" "$share/doc/gpupower/copyright"
gzip -9n "$share"/man/man?/*
glibc=$(objdump -p "$package_root/usr/bin/gpupower" "$package_root"/usr/lib/gpupower/*gpupower* |
    sed -n 's/.* GLIBC_\([0-9.]*\)$/\1/p' | sort -V | tail -n 1)

mkdir "$package_root/DEBIAN"
cat >"$package_root/DEBIAN/control" <<END
Package: gpupower
Version: $version
Architecture: $arch
Maintainer: ${MAINTAINER:-gpupower <root@localhost>}
Installed-Size: $(du -sk "$package_root" | cut -f 1)
Depends: libc6 (>= $glibc), libgcc-s1
Section: admin
Priority: optional
Description: named GPU power profiles and per-job GPU energy for Slurm
 A SPANK plugin and the gpupower command. The plugin loads only in the Slurm
 release that the version names. It is inactive until the line in
 /usr/share/gpupower/plugstack.conf is added to Slurm's plugstack.conf.
END
printf '/etc/gpupower/%s\n' gpupower.toml profiles.toml >"$package_root/DEBIAN/conffiles"
(cd "$package_root" && find usr -type f -exec md5sum {} + | sort -k 2 >DEBIAN/md5sums)

write_maintainer_script() {
    printf '#!/bin/sh\nset -e\n%s\n' "$2" >"$package_root/DEBIAN/$1"
    chmod 755 "$package_root/DEBIAN/$1"
}
reload='[ ! -d /run/systemd/system ] || systemctl daemon-reload || true'
write_maintainer_script postinst "$reload"
write_maintainer_script postrm "$reload"
write_maintainer_script prerm "[ \"\$1\" != remove ] || /usr/lib/gpupower/deactivate --removing"

mkdir -p "$DIST"
dpkg-deb --root-owner-group -Zgzip --build "$package_root" "$DIST/gpupower_${version}_$arch.deb"
