#!/usr/bin/env bash
# usage: build.sh CACHE
# Builds the guest beneath CACHE, unless it is there already, and prints the folder that has its vmlinuz and root.img.
# It needs root, on Debian 12 for amd64. What is fetched is cached apart, so that a change to the driver takes seconds.
set -euo pipefail
umask 022
kit=$(dirname "$(readlink -f "$0")")
mkdir -p "$1"
cache=$(readlink -f "$1")

# A second build waits here for the first, and then finds its result.
exec 9>"$cache/lock"
flock 9

hash_of() { (cd "$kit" && find "$@" -type f -exec sha256sum {} + | LC_ALL=C sort | sha256sum | cut -c1-16); }
fetched=$cache/fetched-$(hash_of fetch.sh)
built=$cache/built-$(hash_of .)
work=$cache/work

fetch() {
	rm -rf "$work"
	mkdir "$work"
	"$kit/fetch.sh" "$work"
	mv "$work" "$fetched"
}

build() {
	local version headers
	version=$(cat "$fetched/version")
	headers=$fetched/kernel/usr/src/linux-headers-$version
	rm -rf "$work"
	mkdir -p "$work/result"
	cd "$work"

	# The headers are not installed, so the absolute path in their Makefile must be rewritten.
	sed -i "s|^include .*/usr/src/|include $fetched/kernel/usr/src/|" "$headers/Makefile"
	cp -r "$kit/driver" .
	make --silent -C "$headers" M="$work/driver" modules

	cp -a "$fetched/root" .
	cp -r "$kit/files/." root/
	for program in gpujob nvidia-smi; do
		gcc -O -Wall -D_GNU_SOURCE -static -pthread -I driver -o "root/usr/bin/$program" "$kit/programs/$program.c"
	done
	mkdir -p root/usr/lib/modules
	cp -a "$fetched/kernel/lib/modules/$version" root/usr/lib/modules/
	cp driver/nvidia.ko "root/usr/lib/modules/$version/"
	chroot root bash -s "$version" <"$kit/setup.sh"

	cp "$fetched/kernel/boot/vmlinuz-$version" result/vmlinuz
	mkfs.ext4 -q -d root result/root.img 2G
	mv result "$built"
	rm -r "$work"
}

[ -d "$fetched" ] || fetch >&2
[ -d "$built" ] || build >&2
echo "$built"
