# docker build --build-arg VARIANT=cuda -t fitserve:0.1.0-cuda .    VARIANT is cpu, cuda or vulkan
ARG VARIANT=cpu
ARG CUDA_VERSION=12.8.1

# Each pair has the same Python, because the environment is copied from one to the other.
FROM debian:12-slim AS build-cpu
FROM debian:12-slim AS run-cpu
FROM nvidia/cuda:${CUDA_VERSION}-devel-ubuntu24.04 AS build-cuda
FROM nvidia/cuda:${CUDA_VERSION}-runtime-ubuntu24.04 AS run-cuda
FROM debian:13-slim AS build-vulkan
FROM debian:13-slim AS run-vulkan
ENV NVIDIA_DRIVER_CAPABILITIES=graphics,utility

FROM build-${VARIANT} AS build
ARG VARIANT
WORKDIR /src
COPY scripts/image-packages scripts/
RUN apt-get update && scripts/image-packages build "$VARIANT"
ARG CMAKE_ARGS
COPY pyproject.toml ./
COPY scripts/image-install scripts/install-engine scripts/
# The cache keeps the engine's wheel when only the rest of pyproject.toml changes.
RUN --mount=type=cache,target=/root/.cache/fitserve scripts/image-install engine /opt/fitserve
COPY README.md ./
COPY fitserve fitserve
RUN scripts/image-install fitserve /opt/fitserve

FROM run-${VARIANT}
ARG VARIANT
RUN --mount=source=scripts/image-packages,target=/mnt/image-packages \
    apt-get update && /mnt/image-packages run "$VARIANT" && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --home-dir /var/lib/fitserve --create-home fitserve
COPY --from=build /opt/fitserve /opt/fitserve
ENV PATH=/opt/fitserve/bin:$PATH
ENV HOME=/var/lib/fitserve
ENV HF_HOME=/var/lib/fitserve/huggingface
ENV FITSERVE_STATE_DIR=/var/lib/fitserve/state
ENV FITSERVE_HOST=0.0.0.0
USER 10001:10001
WORKDIR /var/lib/fitserve
VOLUME /var/lib/fitserve
EXPOSE 8080
# A worker that dies orphans its intake processes, which only an init reaps. -s lets tini do so under another init too.
ENTRYPOINT ["tini", "-s", "--", "fitserve"]
CMD ["serve"]
