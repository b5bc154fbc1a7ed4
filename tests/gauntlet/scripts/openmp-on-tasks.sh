#!/bin/bash
# True need: cpus=2 mib=300
#SBATCH --ntasks=32
#SBATCH --nodes=1
#SBATCH --mem=32G
#SBATCH --time=08:00:00
set -e
export OMP_NUM_THREADS=$SLURM_NTASKS
./work 300
