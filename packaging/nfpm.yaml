# Read by build.sh, from inside one target's folder.
name: quench
arch: ${ARCH}
version: ${VERSION}
section: admin
maintainer: The quench authors
description: Stop every process of a GPU job, and verify that the GPU came back
license: MIT
contents:
  - {src: quench, dst: /usr/bin/quench}
  - {src: man/*, dst: /usr/share/man/man1/}
  - {src: completions/quench.bash, dst: /usr/share/bash-completion/completions/quench}
  - {src: completions/_quench, dst: /usr/share/zsh/vendor-completions/_quench, packager: deb}
  - {src: completions/_quench, dst: /usr/share/zsh/site-functions/_quench, packager: rpm}
  - {src: completions/quench.fish, dst: /usr/share/fish/vendor_completions.d/quench.fish}
  - {src: systemd/quench-watch.service, dst: /usr/lib/systemd/system/quench-watch.service}
  - {src: systemd/user/quench-watch.service, dst: /usr/lib/systemd/user/quench-watch.service}
  - {src: slurm/epilog.sh, dst: /usr/share/quench/slurm/epilog.sh}
  - {src: slurm/healthcheck.sh, dst: /usr/share/quench/slurm/healthcheck.sh}
  - {src: pbs/epilogue.sh, dst: /usr/share/quench/pbs/epilogue.sh}
  - {src: htcondor/job-wrapper.sh, dst: /usr/share/quench/htcondor/job-wrapper.sh}
  - {src: prometheus/alerts.yml, dst: /usr/share/quench/prometheus/alerts.yml}
  - {src: examples, dst: /usr/share/quench/examples, type: tree}
  - {src: docs, dst: /usr/share/doc/quench/docs, type: tree}
  - {src: README.md, dst: /usr/share/doc/quench/README.md}
  - {src: LICENSE, dst: /usr/share/doc/quench/copyright}
