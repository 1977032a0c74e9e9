# Two targets: `slim` for the API and the tasks, and `gpu` for workers.
# .ci/check-images runs these steps without Docker, so every path stays under /opt/lensq.

FROM python:3.14-slim-bookworm AS libraries
RUN useradd --uid 10001 --no-create-home --home-dir /opt/lensq/home lensq
# For PDFs that do not embed their fonts. Workers draw pages, and the API draws their thumbnails.
RUN apt-get update \
 && apt-get install --yes --no-install-recommends fonts-liberation fonts-dejavu fonts-noto-core fonts-noto-cjk \
 && apt-get clean
ENV PATH=/opt/lensq/venv/bin:$PATH PIP_NO_CACHE_DIR=1 PYTHONUNBUFFERED=1
WORKDIR /opt/lensq/source
COPY pyproject.toml constraints.txt ./
RUN python3 -m venv /opt/lensq/venv \
 && python -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")' > all.txt \
 && grep -vE '^(numba|torch|transformers|triton)([^a-z0-9_-]|$)' all.txt > slim.txt \
 && pip install --constraint constraints.txt --requirement slim.txt
# Weights and compiled kernels are cached in the home folder. A new volume takes its owner from here.
RUN install -d -o 10001 /opt/lensq/home /opt/lensq/store
ENTRYPOINT ["lensq"]

FROM libraries AS gpu
# Triton compiles a small C launcher when it first runs. CUDA's libraries come with torch.
RUN apt-get update \
 && apt-get install --yes --no-install-recommends gcc libc6-dev \
 && apt-get clean
RUN pip install --constraint constraints.txt --requirement all.txt triton
COPY README.md LICENSE ./
COPY lensq lensq
RUN pip install --no-deps .
ENV HOME=/opt/lensq/home NVIDIA_DRIVER_CAPABILITIES=compute,utility
WORKDIR /opt/lensq/home
USER 10001
CMD ["worker", "--device", "cuda"]

FROM libraries AS slim
COPY README.md LICENSE ./
COPY lensq lensq
RUN pip install --no-deps .
ENV HOME=/opt/lensq/home
WORKDIR /opt/lensq/home
USER 10001
EXPOSE 8000
CMD ["api", "--host", "0.0.0.0"]
