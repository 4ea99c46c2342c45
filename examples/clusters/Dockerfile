# From the project's root: docker build -f examples/clusters/Dockerfile -t zmqloader .
# Whoever can pull an image can read it, so the key and the data are mounted when it runs.
FROM python:3.11-slim
WORKDIR /app
COPY pyproject.toml README.md ./
COPY zmqloader zmqloader
RUN pip install --no-cache-dir . && rm -r zmqloader
COPY examples/*.py examples/
