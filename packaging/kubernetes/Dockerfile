# Build this in a folder that has the static quench for the nodes' architecture.
# NVIDIA's container runtime adds nvidia-smi, which needs a base with glibc.
ARG BASE=debian:stable-slim
FROM $BASE
COPY quench /usr/local/bin/quench
ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=utility
ENTRYPOINT ["quench"]
