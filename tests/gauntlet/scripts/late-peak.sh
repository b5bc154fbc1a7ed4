#!/bin/bash
# True need: cpus=1 mib=700
#SBATCH --cpus-per-task=32
#SBATCH --mem=32G
#SBATCH --time=08:00:00
set -e
./work 20
./work 20
./work 700
