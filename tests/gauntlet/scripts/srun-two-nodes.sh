#!/bin/bash
# True need: cpus=4 mib=800
#SBATCH -N 2
#SBATCH -n 4
#SBATCH -c 8
#SBATCH --mem=32G
#SBATCH --time=08:00:00
set -e
srun ./mpi-work 200
