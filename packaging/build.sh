#!/usr/bin/env bash
# Builds the archives, .deb and .rpm into dist/. It needs only Go and git.
# Arguments, such as linux/amd64, choose among the targets.
set -euo pipefail
cd "$(dirname "$0")/.."
[ $# -gt 0 ] || set -- linux/amd64 linux/arm64 darwin/amd64 darwin/arm64

dist=$PWD/dist
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export CGO_ENABLED=0
VERSION=$(git describe --tags --exact-match 2>/dev/null || echo "0.0.$(git rev-list --count HEAD)")
export VERSION=${VERSION#v}

nfpm=$(command -v nfpm) || {
	GOBIN=$work go install github.com/goreleaser/nfpm/v2/cmd/nfpm@v2.48.0
	nfpm=$work/nfpm
}
mkdir -p "$dist" "$work/common"
go run ./packaging/manual "$work/common"
gzip -9n "$work"/common/man/*
cp -r README.md LICENSE docs examples packaging/{systemd,slurm,pbs,htcondor,prometheus} "$work/common"

for target; do
	export ARCH=${target#*/}
	name=quench_${VERSION}_${target%/*}_$ARCH
	cp -r "$work/common" "$work/$name"
	# GOFLAGS may have turned off the recording of the commit, which --version gives.
	GOOS=${target%/*} GOARCH=$ARCH go build -buildvcs=true -trimpath -ldflags='-s -w' -o "$work/$name/quench" ./cmd/quench
	tar -czf "$dist/$name.tar.gz" -C "$work" "$name"
	if [ "${target%/*}" = linux ]; then
		for format in deb rpm; do
			(cd "$work/$name" && "$nfpm" package --config "$dist/../packaging/nfpm.yaml" --packager "$format" --target "$dist")
		done
	fi
done
