#!/bin/bash
# True need: cpus=1 mib=300
#SBATCH --cpus-per-task=1
#SBATCH --mem=32G
#SBATCH --time=1
set -e
# Each link queues the next before it starts, and the one that finishes the work takes that back.
next=$(sbatch --parsable --dependency=afterany:$SLURM_JOB_ID chain.sh)
CHECKPOINT=chain.saved ./work 300
scancel $next
