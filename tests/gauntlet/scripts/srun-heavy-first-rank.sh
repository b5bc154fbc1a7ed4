#!/bin/bash
# True need: cpus=4 mib=650
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --cpus-per-task=8
#SBATCH --mem-per-cpu=2G
#SBATCH --time=08:00:00
set -e
FIRST_RANK_MIB=500 srun ./mpi-work 50
