#!/bin/bash
# True need: cpus=4 mib=600
#SBATCH --nodes=1
#SBATCH --ntasks=32
#SBATCH --time=08:00:00
set -e
for part in 1 2 3 4; do
    srun --exact -N1 -n1 ./work 150 4 &
done
wait
