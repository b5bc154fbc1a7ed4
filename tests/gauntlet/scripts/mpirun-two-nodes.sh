#!/bin/bash
# True need: cpus=4 mib=800
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --cpus-per-task=8
#SBATCH --mem=32G
#SBATCH --time=08:00:00
set -e
mpirun ./mpi-work 200
