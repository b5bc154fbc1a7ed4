#!/bin/bash
# True need: cpus=1 mib=300
#SBATCH --cpus-per-task=1
#SBATCH --mem=32G
#SBATCH --time=1
set -e
# Each link queues the next before it starts, and takes that back unless its time limit is what ends it.
next=$(sbatch --parsable --dependency=afterany:$SLURM_JOB_ID chain.sh)
status=0
CHECKPOINT=chain.saved ./work 300 || status=$?
[ $status = 143 ] || scancel $next
exit $status
