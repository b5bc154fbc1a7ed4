#!/bin/bash
# True need: cpus=8 mib=300 least_cpus=8
#SBATCH --cpus-per-task=64
#SBATCH --mem=32G
#SBATCH --time=08:00:00
set -e
THREADS=8
export OMP_NUM_THREADS=$THREADS
./work 300
