# The image for `tpuframe launch --on gke`. To add a task or data of your own, build on it and
# copy them to /work.
# libtpu exists only for x86-64, and on another platform pip would leave it out without a word.
FROM --platform=linux/amd64 python:3.12-slim

COPY pyproject.toml requirements.lock README.md LICENSE /src/
COPY configs /src/configs
COPY tpuframe /src/tpuframe
# Every extra that a config can ask for. For a smaller image, give --build-arg EXTRAS=tpu.
ARG EXTRAS=tpu,wandb,mlflow,sparsecore
RUN pip install --no-cache-dir --constraint /src/requirements.lock "/src[${EXTRAS}]" \
    && pip show --quiet libtpu

WORKDIR /work
ENV PYTHONUNBUFFERED=1
ENTRYPOINT ["tpuframe"]
