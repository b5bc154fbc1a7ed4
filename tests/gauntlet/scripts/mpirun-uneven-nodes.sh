#!/bin/bash
# True need: cpus=5 mib=750
#SBATCH --nodes=2
#SBATCH --ntasks=5
#SBATCH --mem=32G
#SBATCH --time=08:00:00
set -e
mpirun ./mpi-work 150
