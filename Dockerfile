# docker build -t hotslot .                 # Or with --target cuda, gaudi or ray.
# docker run -p 8000:8000 -v hotslot-models:/models hotslot [MODEL] [options]
#
# The first start downloads the model. Change the port with HOTSLOT_PORT, so that the health
# check follows.

# Intel's own build of torch, which has HPU graphs. Its version must match the host's driver.
ARG GAUDI_IMAGE=vault.habana.ai/gaudi-docker/1.24.1/ubuntu24.04/habanalabs/pytorch-installer-2.11.0:latest

FROM ${GAUDI_IMAGE} AS gaudi
COPY . /src
# Held to the image's torch and bridge, pip fails rather than replace either.
RUN pip list --format freeze | grep -iE '^(torch|habana.torch.plugin)==' > /tmp/image.txt \
    && pip install --no-cache-dir -c /tmp/image.txt '/src[gaudi,ray]'
ENV HF_HOME=/models HOTSLOT_HOST=0.0.0.0 HOTSLOT_DEVICE=hpu
# Compiled shapes then outlast the container.
ENV XDG_CACHE_HOME=/models/cache
COPY configs /etc/hotslot
VOLUME /models
EXPOSE 8000
HEALTHCHECK --start-period=90m --interval=15s --timeout=5s CMD python3 -P -m app.health_check
ENTRYPOINT ["hotslot", "serve"]

FROM python:3.11-bookworm AS build
COPY . /src
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheel /src

FROM python:3.11-slim-bookworm AS runtime
# KubeRay may run ray in a login shell, which resets PATH.
RUN useradd --create-home --uid 10001 hotslot && install -d -o hotslot /models \
    && python -m venv /opt/hotslot && ln -s /opt/hotslot/bin/ray /usr/local/bin/
COPY constraints.txt /opt/hotslot/
ENV PATH=/opt/hotslot/bin:$PATH HF_HOME=/models HOTSLOT_HOST=0.0.0.0
VOLUME /models
EXPOSE 8000
HEALTHCHECK --start-period=15m --interval=15s --timeout=5s CMD python -P -m app.health_check
ENTRYPOINT ["hotslot", "serve"]

FROM runtime AS cuda
# Triton needs a C compiler when it runs. The probes of KubeRay before 1.6 call wget.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev wget \
    && rm -r /var/lib/apt/lists/*
# pip's default torch brings CUDA's libraries and Triton along.
ARG TORCH_INDEX_URL
RUN pip install --no-cache-dir -c /opt/hotslot/constraints.txt \
    ${TORCH_INDEX_URL:+--index-url "$TORCH_INDEX_URL"} torch
COPY --from=build /wheel /wheel
RUN pip install --no-cache-dir -c /opt/hotslot/constraints.txt "$(ls /wheel/*.whl)[cuda,ray]"
COPY configs /etc/hotslot
ENV HOTSLOT_DEVICE=cuda TRITON_CACHE_DIR=/models/triton NVIDIA_DRIVER_CAPABILITIES=compute,utility
# GKE mounts the driver here, and does not tell the loader.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin
USER 10001

FROM runtime AS cpu-packages
# pip's default torch is a CUDA build, several GB that these images would never use.
ARG TORCH_INDEX_URL
COPY install_torch.py /opt/hotslot/
RUN python /opt/hotslot/install_torch.py --build cpu --no-cache-dir
COPY --from=build /wheel /wheel
RUN pip install --no-cache-dir -c /opt/hotslot/constraints.txt /wheel/*.whl
COPY configs /etc/hotslot

FROM cpu-packages AS ray
RUN apt-get update && apt-get install -y --no-install-recommends wget \
    && rm -r /var/lib/apt/lists/* \
    && pip install --no-cache-dir -c /opt/hotslot/constraints.txt "$(ls /wheel/*.whl)[ray]"
USER 10001

# The last stage is the default.
FROM cpu-packages AS cpu
USER 10001
