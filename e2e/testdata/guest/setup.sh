#!/usr/bin/env bash
# usage: setup.sh KERNEL_VERSION
# build.sh runs this in the guest's root, by chroot.
set -euo pipefail

depmod "$1"
echo guest >/etc/hostname
echo '127.0.0.1 localhost guest' >/etc/hosts
: >/etc/resolv.conf
echo 0123456789abcdef0123456789abcdef >/etc/machine-id
mkdir /payload
echo nvidia >/etc/modules-load.d/nvidia.conf
printf 'c /dev/nvidia%s 0666 - - - 195:%s\n' 0 0 1 1 ctl 255 >/etc/tmpfiles.d/nvidia.conf
cp /usr/bin/gpujob /usr/bin/nvidia-persistenced

# What is under test arrives on the second disk, so a new build of quench needs no new image.
ln -s /payload/quench /payload/actor /usr/bin/

# alice is an ordinary user with sudo. Root logs in as her over loopback, with a throwaway key.
useradd --create-home --uid 1000 --shell /bin/bash --password '*' alice
echo 'alice ALL=(ALL) NOPASSWD: ALL' >/etc/sudoers.d/alice
mkdir -p /root/.ssh /home/alice/.ssh
ssh-keygen -q -t ed25519 -N '' -C guest -f /root/.ssh/id_ed25519
cp /root/.ssh/id_ed25519.pub /home/alice/.ssh/authorized_keys
chown -R alice: /home/alice
printf '%s\n' 'ListenAddress 127.0.0.1' 'HostKey /etc/ssh/ssh_host_ed25519_key' >/etc/ssh/sshd_config.d/testbed.conf
# The default key exchange is slow under emulation.
printf '%s\n' 'StrictHostKeyChecking accept-new' 'LogLevel ERROR' 'KexAlgorithms curve25519-sha256' >/root/.ssh/config
rm -f /etc/update-motd.d/*

# A short grace lets clients go on soon after the server is back.
printf '%s\n' '[nfsd]' host=127.0.0.1 vers3=n threads=2 grace-time=10 lease-time=10 >/etc/nfs.conf.d/testbed.conf

systemctl --quiet enable testbed
systemctl --quiet disable nfs-server nfs-client.target nfs-blkmap rpcbind.socket rpcbind
# The guest needs none of these, and each would slow down every boot.
systemctl --quiet mask getty.target serial-getty@ttyS0 ldconfig systemd-journal-catalog-update timers.target \
	modprobe@.service systemd-udevd systemd-udev-trigger systemd-udevd-{control,kernel}.socket \
	systemd-{sysusers,random-seed,update-utmp,update-utmp-runlevel,binfmt,pstore} \
	{dev-hugepages,sys-kernel-debug,sys-kernel-tracing}.mount
