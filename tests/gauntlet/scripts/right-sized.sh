#!/bin/bash
# True need: cpus=1 mib=300
#SBATCH --mem=400M
#SBATCH --time=10
set -e
./work 300
