# From the repository's root:
#   docker build -f deploy/Dockerfile -t asyncrl .
#   docker run --init --shm-size 1g --stop-timeout 180 --volume asyncrl:/data asyncrl
# For CUDA, add --build-arg TORCH_INDEX=https://pypi.org/simple and run with --gpus all.
# For extras, add --build-arg EXTRAS=[atari,spiel].
FROM python:3.12-slim

ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
ARG EXTRAS=""

# For server.compile: torch builds its CPU kernels with g++, and Triton its launchers with gcc.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*
RUN pip install --no-cache-dir --index-url "$TORCH_INDEX" torch==2.13.0
COPY pyproject.toml README.md /opt/asyncrl/
COPY asyncrl /opt/asyncrl/asyncrl
COPY configs /opt/asyncrl/configs
RUN pip install --no-cache-dir "/opt/asyncrl$EXTRAS" \
    && useradd --create-home --uid 10001 asyncrl \
    && install -d -o asyncrl /data

USER 10001
WORKDIR /data
EXPOSE 7750 7751 9750
ENTRYPOINT ["asyncrl"]
CMD ["train", "cartpole", "--resume", "run"]
