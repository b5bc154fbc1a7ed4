#!/bin/bash
# True need: cpus=1 mib=400
#SBATCH -n 32
#SBATCH --mem-per-cpu 1G
#SBATCH -t 480
set -e
./work 400
