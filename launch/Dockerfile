# From the repository's root, with ACCELERATOR=tpu, cuda,gcs or cuda12,gcs:
#   docker build -f launch/Dockerfile --build-arg ACCELERATOR=tpu -t reef-jax .
FROM python:3.11-slim
ARG ACCELERATOR=tpu
RUN apt-get update && apt-get install --yes --no-install-recommends bubblewrap && rm -rf /var/lib/apt/lists/*
COPY setup.cfg pyproject.toml README.md LICENSE /source/
COPY configs /source/configs
COPY reef_jax /source/reef_jax
RUN pip install --no-cache-dir "/source[${ACCELERATOR}]"
ENV PYTHONUNBUFFERED=1
WORKDIR /work
CMD ["reef-jax", "--help"]
