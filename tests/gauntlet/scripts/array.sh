#!/bin/bash
# True need: cpus=1 mib=600
#SBATCH --array=1-3
#SBATCH --cpus-per-task=32
#SBATCH --mem=32G
#SBATCH --time=08:00:00
set -e
sizes=(0 40 600 80)
./work ${sizes[$SLURM_ARRAY_TASK_ID]}
