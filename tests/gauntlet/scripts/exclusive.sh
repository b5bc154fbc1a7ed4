#!/bin/bash
# True need: cpus=1 mib=400
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=08:00:00
set -e
./work 400
