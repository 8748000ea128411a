# A server with its kernels compiled. From the project's root:
#   docker build -f deploy/Dockerfile -t embertier .
FROM python:3.12-slim

# Add torch to serve a click model or your own module.
ARG EXTRAS=serve,s3,kafka,redis

# Kernels for any x86 CPU with AVX2, so that the image need not be built where it runs.
ENV NUMBA_CACHE_DIR=/opt/kernels \
    NUMBA_CPU_NAME=x86-64-v3 \
    NUMBA_CPU_FEATURES=+avx,+avx2,+f16c,+sse4.2

COPY pyproject.toml README.md /opt/source/
COPY src /opt/source/src
RUN pip install --no-cache-dir "/opt/source[$EXTRAS]" && rm -r /opt/source
RUN embertier warm-up && chmod -R a+rX /opt/kernels

USER 10001:10001
EXPOSE 8000 8001
ENTRYPOINT ["embertier"]
