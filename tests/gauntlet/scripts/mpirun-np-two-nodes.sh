#!/bin/bash
# True need: cpus=4 mib=800
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=16
#SBATCH --mem=32G
#SBATCH --time=08:00:00
set -e
mpirun -np 4 --map-by node ./mpi-work 200
