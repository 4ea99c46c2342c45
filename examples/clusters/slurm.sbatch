#!/bin/bash
# One job of two parts: a GPU node that trains, and CPU nodes that feed it. The home and the working
# folder must be shared. Add your --partition to each part, and from the project's root run:
#
#     sbatch examples/clusters/slurm.sbatch train.lmdb
#
#SBATCH --nodes=1 --ntasks=1 --gpus-per-node=4 --cpus-per-task=8
#SBATCH hetjob
#SBATCH --nodes=2 --ntasks-per-node=1 --cpus-per-task=32
set -euo pipefail

store=$1
folder=$PWD/pools-$SLURM_JOB_ID

# With these flags, the end of one pool or node does not take the others along.
srun --het-group=1 --no-kill --kill-on-bad-exit=0 \
    zmqloader serve --bind tcp://0.0.0.0:0 --announce "$folder" &
pools=$!
trap 'kill $pools; wait; rm -rf "$folder"' EXIT

srun --het-group=0 \
    torchrun --standalone --nproc-per-node auto examples/train_ddp.py "$store" --pool "$folder"
