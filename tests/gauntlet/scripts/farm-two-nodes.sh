#!/bin/bash
# True need: cpus=4 mib=1200
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --cpus-per-task=8
#SBATCH --mem-per-cpu=1G
#SBATCH --time=08:00:00
set -e
for part in 1 2 3 4; do
    srun --exact -N1 -n1 -c $SLURM_CPUS_PER_TASK ./work 300 4 &
done
wait
