# One image for the service and for every Ray node. From the repository's root:
#   docker build -f deploy/Dockerfile -t aspect-nas .
FROM python:3.11-slim

# torch.compile needs C and C++ compilers. tini reaps the processes that Ray leaves behind.
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ tini \
    && rm -rf /var/lib/apt/lists/*

# Empty gives pip's usual PyTorch, the CUDA build. For the CPU build, give the URL of its index.
ARG TORCH_INDEX=""
WORKDIR /src
COPY constraints.txt .
RUN pip install --no-cache-dir -c constraints.txt --no-deps ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch \
    && pip install --no-cache-dir -c constraints.txt torch
COPY . .
# llama-cpp compiles llama.cpp for the processor that builds the image, so it is not among the defaults.
ARG EXTRAS=onnx,postgres,transformers
RUN pip install --no-cache-dir -c constraints.txt ".[$EXTRAS]" && rm -rf build

# Ray asks cloud metadata addresses what it runs on, unless its home folder holds a cluster config.
RUN useradd --create-home --uid 10001 nas \
    && echo '{}' > /home/nas/ray_bootstrap_config.yaml \
    && install -d -o nas -g nas /cache /checkpoints /data
# GKE mounts NVIDIA's driver in /usr/local/nvidia, and leaves it to the image to look there. Other container
# runtimes add the driver if the image asks for its capabilities. Which GPUs it gets is left to them.
ENV HOME=/home/nas \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    PATH=$PATH:/usr/local/nvidia/bin \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    NAS_CACHE=/cache \
    RAY_AUTH_MODE=token \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=disabled
USER 10001
WORKDIR /home/nas

EXPOSE 8000
HEALTHCHECK --start-period=60s \
    CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/healthz')"]
ENTRYPOINT ["tini", "--"]
CMD ["nas", "serve", "--host=0.0.0.0", "--data-dir=/data"]
