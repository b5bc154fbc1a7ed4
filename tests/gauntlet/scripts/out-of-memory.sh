#!/bin/bash
# True need: cpus=1 mib=400
#SBATCH --mem=300M
#SBATCH --time=10
set -e
./work 400
