#!/bin/bash
# Usage: sbatch [OPTION...] slurm-job.sh DIRECTORY COMMAND...
# Serves DIRECTORY from the job's first node, and runs COMMAND once for each task.
# docs/guides/slurm.md explains it.
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -u
if (($# < 2)); then
  echo "Usage: sbatch [OPTION...] slurm-job.sh DIRECTORY COMMAND..." >&2
  exit 2
fi
directory=$(realpath --canonicalize-missing -- "$1")
shift
host=$(hostname)
private=$(mktemp -d) || exit
# The last element of an array has the id of the whole array.
job=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_JOB_ID:+_$SLURM_ARRAY_TASK_ID}
server='' warned='' cancelled='' is_serving=''

finish() {
  kill "$server" 2>/dev/null && wait "$server"
  rm -rf "$private" ${is_serving:+"$directory.env"}
}
trap finish EXIT
# Slurm's own SIGTERM reaches the tasks too, and they need the server for their last save.
trap cancelled=yes TERM

serve() {
  shardkeep-server --data-dir "$directory" --listen "0.0.0.0:$1" --token-file "$private/tokens" \
    --address-file "$private/address" &
  server=$!
}

SHARDKEEP_TOKEN=$(shardkeep-server token --token-file "$private/tokens" job admin '*') || exit
serve 0
until [[ -s $private/address ]]; do
  kill -0 "$server" 2>/dev/null || exit 1
  sleep 0.1
done
is_serving=yes
port=$(sed 's/.*://' "$private/address")
export SHARDKEEP_SERVER=$host:$port SHARDKEEP_TOKEN
rm -f "$directory.env"
(umask 077 && printf 'export SHARDKEEP_SERVER=%q SHARDKEEP_TOKEN=%q\n' \
  "$SHARDKEEP_SERVER" "$SHARDKEEP_TOKEN" >"$directory.env")
at_start=$(shardkeep ls --json) || exit

# Slurm signals every process of a task, and SIGTERM would kill a data loader's workers. So the
# warning travels as SIGURG, which they ignore, and only COMMAND's own process gets SIGTERM.
task() {
  RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS LOCAL_RANK=$SLURM_LOCALID "$@" &
  trap 'kill -TERM $!' URG
  trap : TERM
  while kill -0 $! 2>/dev/null; do wait $!; done
  wait $!
}
trap 'warned=yes; scancel --signal=URG "$job"' USR1
export MASTER_ADDR=$host MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
srun --export=ALL --kill-on-bad-exit=0 --wait=30 ${SLURM_CPUS_PER_TASK:+-c "$SLURM_CPUS_PER_TASK"} \
  bash -c "$(declare -f task); task \"\$@\"" task "$@" &
tasks=$!
while kill -0 "$tasks" 2>/dev/null; do
  kill -0 "$server" 2>/dev/null || serve "$port" # The tasks retry meanwhile.
  sleep 1
done
wait "$tasks"
status=$?

# A job that saved nothing would do no better the next time.
if [[ $warned && ! $cancelled && $status != 0 && $(shardkeep ls --json) != "$at_start" ]]; then
  finish
  scontrol requeue "$job"
fi
exit "$status"
