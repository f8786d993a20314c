# docker build --tag llamita .                            for CPUs
# docker build --tag llamita --build-arg DEVICE=cuda .    for NVIDIA GPUs
ARG DEVICE=cpu

FROM python:3.11-slim-bookworm AS base
ENV PATH=/opt/llamita/bin:$PATH

FROM base AS build
RUN apt-get update && apt-get install --yes --no-install-recommends g++
RUN python -m venv /opt/llamita
WORKDIR /source
COPY constraints.txt ./
ARG DEVICE
ARG CPU_TORCH_INDEX=https://download.pytorch.org/whl/cpu
# PyPI's torch is the CUDA build, and brings Triton.
RUN if [ "$DEVICE" = cpu ]; then index="--index-url=$CPU_TORCH_INDEX"; fi \
    && pip install --no-cache-dir --constraint constraints.txt $index torch
COPY . ./
RUN pip install --no-cache-dir --constraint constraints.txt .
# pip succeeds even if the kernels fail to compile. The image must not.
RUN python -c "from llamita.kernels.cpu.library import load; assert load(), 'the CPU kernels were not built'"

FROM base AS cpu

FROM base AS cuda
# Triton compiles its launchers at run time.
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*

FROM ${DEVICE}
RUN useradd --uid 10001 --home-dir /cache llamita && install --directory --owner llamita /cache
COPY --from=build /opt/llamita /opt/llamita
ARG DEVICE
# Models, tuned tables and Triton's kernels all go under HOME. Requests end before `docker stop` kills, after 10 s.
ENV HOME=/cache LLAMITA_DEVICE=$DEVICE LLAMITA_HOST=0.0.0.0 LLAMITA_PORT=8000 LLAMITA_SHUTDOWN_SECONDS=7
USER 10001
VOLUME /cache
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=10m CMD ["python", "-c", \
    "import httpx, os; httpx.get(f'http://127.0.0.1:{os.environ[\"LLAMITA_PORT\"]}/health', trust_env=False).raise_for_status()"]
ENTRYPOINT ["llamita"]
CMD ["serve"]
