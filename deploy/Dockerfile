# One image for Ray's head, its workers and MLflow's server. From the repository's root:
#
#   docker build --file deploy/Dockerfile --target cpu --tag plait:cpu .
#
# The other targets are cuda and tpu.

FROM python:3.11-slim-bookworm AS system
# torch.compile needs g++, and KubeRay's probes need wget. Debian's mirrors drop old versions.
# hadolint ignore=DL3008
RUN apt-get update \
 && apt-get install --yes --no-install-recommends g++ wget \
 && rm -rf /var/lib/apt/lists/* \
 && useradd --create-home --uid 1000 plait \
 && install --directory --owner plait /var/lib/mlflow
# A Ray head that finds this file does not ask the clouds' metadata addresses where it is.
RUN echo '{}' > /home/plait/ray_bootstrap_config.yaml
# On SIGTERM a node drains for at most 870 seconds, within a grace period of 900.
ENV PIP_NO_CACHE_DIR=1 \
    RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S=870 \
    RAY_AUTH_MODE=token \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9/ \
    MLFLOW_DISABLE_TELEMETRY=true \
    MLFLOW_MODEL_CATALOG_URI="" \
    HF_HUB_DISABLE_TELEMETRY=1 \
    HF_UPDATE_DOWNLOAD_COUNTS=0
WORKDIR /opt/plait
COPY constraints.txt .

FROM system AS cuda
COPY . .
# PyPI's torch for Linux brings CUDA's libraries. The host has only to supply the driver.
# hadolint ignore=DL3013
RUN pip install --constraint constraints.txt '.[s3,server,xla]' 'jax[cuda13]'
# GKE mounts the driver's libraries there, and does not tell the loader.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 1000
WORKDIR /home/plait

FROM system AS torch-for-cpu
# hadolint ignore=DL3013
RUN pip install --constraint constraints.txt --no-deps \
    --index-url https://download.pytorch.org/whl/cpu torch
COPY . .

FROM torch-for-cpu AS tpu
# hadolint ignore=DL3013
RUN pip install --constraint constraints.txt '.[s3,server,xla]' 'jax[tpu]'
USER 1000
WORKDIR /home/plait

FROM torch-for-cpu AS cpu
# hadolint ignore=DL3013
RUN pip install --constraint constraints.txt '.[s3,server,xla]'
USER 1000
WORKDIR /home/plait
