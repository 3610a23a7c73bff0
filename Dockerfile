# docker build -t hotslot .
# docker run -p 8000:8000 -v hotslot-models:/models hotslot [MODEL] [options]

FROM python:3.11-bookworm AS build
# On x86-64 the default torch is a CUDA build, several GB that this image never uses.
# Name PyTorch's index of CPU builds here to leave them out.
ARG TORCH_INDEX_URL
WORKDIR /src
COPY constraints.txt ./
RUN python -m venv /opt/hotslot \
    && /opt/hotslot/bin/pip install --no-cache-dir -c constraints.txt \
        ${TORCH_INDEX_URL:+--index-url "$TORCH_INDEX_URL"} torch
COPY . .
RUN /opt/hotslot/bin/pip install --no-cache-dir -c constraints.txt .

FROM python:3.11-slim-bookworm AS cpu
RUN useradd --create-home --uid 10001 hotslot && install -d -o hotslot /models
COPY --from=build /opt/hotslot /opt/hotslot
ENV PATH=/opt/hotslot/bin:$PATH HF_HOME=/models HOTSLOT_HOST=0.0.0.0
USER 10001
VOLUME /models
EXPOSE 8000
# The first start downloads the model. Change the port with HOTSLOT_PORT, so that this follows.
HEALTHCHECK --start-period=15m --interval=15s --timeout=5s \
    CMD python -c "import urllib.request as r; r.urlopen('http://127.0.0.1:${HOTSLOT_PORT:-8000}/health')"
ENTRYPOINT ["hotslot", "serve"]
