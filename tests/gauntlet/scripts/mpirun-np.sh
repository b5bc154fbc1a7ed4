#!/bin/bash
# True need: cpus=4 mib=600
#SBATCH --nodes=1
#SBATCH --ntasks=32
#SBATCH --mem-per-cpu=1G
#SBATCH --time=08:00:00
set -e
mpirun -np 4 ./mpi-work 150
