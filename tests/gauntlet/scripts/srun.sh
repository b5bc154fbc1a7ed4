#!/bin/bash
# True need: cpus=4 mib=600
#SBATCH --nodes=1
#SBATCH --ntasks=4
#SBATCH --cpus-per-task=8
#SBATCH --mem=32G
#SBATCH --time=08:00:00
set -e
srun ./mpi-work 150
