#!/bin/bash
# One agent across time limits, preemption and nodes. With `stayer` on the PATH:
#   sbatch stayer.sbatch --id screening --plan plan.yaml
#SBATCH --job-name=stayer
#SBATCH --time=12:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120

# Slurm warns this shell alone, and a shell hears nothing while a command is in the foreground.
stayer "$@" &
runner=$!
trap 'kill -USR1 $runner' USR1
trap 'kill -TERM $runner' TERM
while kill -0 $runner 2>/dev/null; do wait $runner; done
wait $runner
code=$?

# Slurm requeues a preempted job itself, but not one whose time is up (138) or that paused (75).
if [ $code = 138 ] || [ $code = 75 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $code
