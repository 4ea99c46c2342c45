# Put a store at train.lmdb beside this file. Then:
#
#     zmqloader keygen cluster.key
#     docker compose up --build --exit-code-from trainer
#
# `docker compose scale pool=5` works mid-epoch. Neither service needs a larger /dev/shm.
x-common: &common
  build: {context: ../.., dockerfile: examples/clusters/Dockerfile}
  environment: {ZMQLOADER_KEY_FILE: /run/secrets/key}
  secrets: [key]
  volumes: ["./train.lmdb:/data/train.lmdb:ro"]
  read_only: true
  tmpfs: [/tmp]  # torchrun and torch need it, and a dataset may.

services:
  pool:
    <<: *common
    command: zmqloader serve --bind tcp://0.0.0.0:5555 --workers 4
    deploy: {replicas: 2}
    restart: on-failure
    stop_grace_period: 30s
  trainer:
    <<: *common
    command: >
      torchrun --standalone --nproc-per-node 2
      examples/train_ddp.py /data/train.lmdb --pool tcp://pool:5555
    depends_on: [pool]

secrets:
  key: {file: cluster.key}
