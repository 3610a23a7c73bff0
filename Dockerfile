# docker build -t hotslot .                 # Or with --target cuda, gaudi or ray.
# docker run -p 8000:8000 -v hotslot-models:/models hotslot [MODEL] [options]
#
# The first start downloads the model. Change the port with HOTSLOT_PORT, so that the health
# check follows.

# Intel's own build of torch, which has HPU graphs. Its version must match the host's driver.
ARG GAUDI_IMAGE=vault.habana.ai/gaudi-docker/1.24.1/ubuntu24.04/habanalabs/pytorch-installer-2.11.0:latest

FROM python:3.11-bookworm AS build
# On x86-64 the default torch is a CUDA build, several GB that the cpu image never uses.
# Name PyTorch's index of CPU builds here to leave them out.
ARG TORCH_INDEX_URL
WORKDIR /src
COPY constraints.txt ./
RUN python -m venv /opt/hotslot \
    && /opt/hotslot/bin/pip install --no-cache-dir -c constraints.txt \
        ${TORCH_INDEX_URL:+--index-url "$TORCH_INDEX_URL"} torch
COPY . .
RUN /opt/hotslot/bin/pip install --no-cache-dir -c constraints.txt .

FROM build AS build-ray
RUN /opt/hotslot/bin/pip install --no-cache-dir -c constraints.txt '.[ray]'

FROM ${GAUDI_IMAGE} AS gaudi
COPY . /src
# Held to the image's torch and bridge, pip fails rather than replace either.
RUN pip list --format freeze | grep -iE '^(torch|habana.torch.plugin)==' > /tmp/image.txt \
    && pip install --no-cache-dir -c /tmp/image.txt '/src[gaudi]'
ENV HF_HOME=/models HOTSLOT_HOST=0.0.0.0 HOTSLOT_DEVICE=hpu
COPY configs /etc/hotslot
VOLUME /models
EXPOSE 8000
HEALTHCHECK --start-period=90m --interval=15s --timeout=5s \
    CMD python3 -c "import urllib.request as r; r.urlopen('http://127.0.0.1:${HOTSLOT_PORT:-8000}/health')"
ENTRYPOINT ["hotslot", "serve"]

FROM python:3.11-slim-bookworm AS runtime
RUN useradd --create-home --uid 10001 hotslot && install -d -o hotslot /models
COPY --from=build /opt/hotslot /opt/hotslot
ENV PATH=/opt/hotslot/bin:$PATH HF_HOME=/models HOTSLOT_HOST=0.0.0.0
COPY configs /etc/hotslot
VOLUME /models
EXPOSE 8000
HEALTHCHECK --start-period=15m --interval=15s --timeout=5s \
    CMD python -c "import urllib.request as r; r.urlopen('http://127.0.0.1:${HOTSLOT_PORT:-8000}/health')"
ENTRYPOINT ["hotslot", "serve"]

# torch brings CUDA's libraries and Triton along. Triton needs a C compiler when it runs.
FROM runtime AS cuda
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -r /var/lib/apt/lists/* && python -c "import triton"
ENV HOTSLOT_DEVICE=cuda TRITON_CACHE_DIR=/models/triton NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001

# KubeRay's probes call wget, and it runs ray in a login shell, which resets PATH.
FROM runtime AS ray
COPY --from=build-ray /opt/hotslot /opt/hotslot
RUN apt-get update && apt-get install -y --no-install-recommends wget \
    && rm -r /var/lib/apt/lists/* && ln -s /opt/hotslot/bin/ray /usr/local/bin/
USER 10001

FROM runtime AS cpu
USER 10001
