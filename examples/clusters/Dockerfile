# From the project's root: docker build -f examples/clusters/Dockerfile -t zmqloader .
FROM python:3.11-slim
WORKDIR /app
COPY pyproject.toml README.md ./
COPY zmqloader zmqloader
RUN pip install --no-cache-dir . && rm -r zmqloader
COPY examples examples
