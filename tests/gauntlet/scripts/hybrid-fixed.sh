#!/bin/bash
# True need: cpus=8 mib=400 least_cpus=8
#SBATCH --nodes=2
#SBATCH --ntasks=2
#SBATCH --cpus-per-task=32
#SBATCH --mem-per-cpu=1G
#SBATCH --time=08:00:00
set -e
export OMP_NUM_THREADS=4
srun -c 4 ./mpi-work 200
