#!/bin/bash
# True need: cpus=4 mib=600
#SBATCH --nodes=1 --ntasks=4 --exclusive
#SBATCH --time=08:00:00
set -e
mpirun ./mpi-work 150
