#!/usr/bin/env bash
# usage: fetch.sh DIR
# Fetches the guest's kernel into DIR/kernel, and installs Debian 12 in DIR/root. build.sh runs it.
set -euo pipefail
cd "$1"

depends() { apt-cache depends "$1" | sed -n 's/.*Depends: \(linux-.*\)/\1/p' | grep -v linux-compiler; }

# The cloud kernel has NVMe and ext4 built in, so it needs no initrd.
image=$(depends linux-image-cloud-amd64)
version=${image#linux-image-}
mapfile -t build_files < <(depends "linux-headers-$version")
mkdir -m 777 packages
(cd packages && apt-get -qq download "$image" "linux-headers-$version" "${build_files[@]}")
for package in packages/*.deb; do dpkg-deb --extract "$package" kernel; done
rm -r packages
echo "$version" >version

# mmdebstrap starts no service, and mounts /proc and /sys read-only, so no package tunes this machine's kernel.
packages=systemd,systemd-sysv,udev,dbus,dbus-user-session,libpam-systemd,openssh-server,kmod,nfs-kernel-server
packages+=,sqlite3,sudo,procps,iproute2
unshare --mount --pid --fork --mount-proc \
	mmdebstrap --quiet --mode=root --variant=essential --include="$packages" bookworm root
