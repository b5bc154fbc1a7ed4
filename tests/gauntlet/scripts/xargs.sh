#!/bin/bash
# True need: cpus=4 mib=600 least_cpus=4
#SBATCH --cpus-per-task=32
#SBATCH --mem=32G
#SBATCH --time=08:00:00
set -e
seq 4 | xargs -P 4 -I{} ./work 150 4
