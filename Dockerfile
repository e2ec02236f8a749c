# Builds and runs TensorRT engines on an NVIDIA GPU. It has no PyTorch. See docs/how-to/install.md.
FROM python:3.12-slim

# gpu for driver 580 or later, gpu-cu12 for 535 or later. CUDA's libraries come as wheels.
ARG EXTRA=gpu

# NVIDIA's container toolkit reads these, and mounts the host's driver.
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
# The timing cache must be writable by whichever user runs the container.
ENV XDG_CACHE_HOME=/tmp/cache

COPY pyproject.toml README.md LICENSE /src/
COPY yolo_deploy /src/yolo_deploy
RUN pip install --no-cache-dir "/src[${EXTRA},opencv,video,serve]" && rm -r /src

# For `serve --host 0.0.0.0`. See docs/how-to/serve.md.
EXPOSE 8000
USER nobody
WORKDIR /data
ENTRYPOINT ["yolo-deploy"]
CMD ["doctor"]
