#!/bin/bash
# True need: cpus=1 mib=600
#SBATCH --cpus-per-task=32
#SBATCH --mem-per-cpu=25M
#SBATCH --time=08:00:00
set -e
./work 600
