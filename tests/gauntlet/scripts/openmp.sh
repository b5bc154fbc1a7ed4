#!/bin/bash
# True need: cpus=2 mib=400
#SBATCH -c32 --mem=32000 -t 1-0   # generous
#SBATCH --mincpus=32
#SBATCH --time-min=12:00:00
set -e
export OMP_NUM_THREADS=$SLURM_CPUS_PER_TASK
./work 400
