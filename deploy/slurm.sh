#!/usr/bin/env bash
# Run a `nas` command on a Ray cluster that lasts as long as the job:
#   sbatch --nodes=4 --gpus-per-node=4 --time=24:00:00 deploy/slurm.sh search spec.toml
#SBATCH --job-name=aspect-nas
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --no-kill
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

: "${1:?give a nas command, such as: search spec.toml}"
: "${NAS_DB:?set it to a PostgreSQL URL, as SQLite does not work over a network file system}"
: "${NAS_CHECKPOINTS:?set it to a folder that every node sees, or to an s3:// URL}"

ip=${HEAD_IP:-$(hostname -I | cut -d ' ' -f 1)}
port=${HEAD_PORT:-6379}
RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled
export NAS_RAY=$ip:$port

scratch=$(mktemp -d /tmp/ray.XXXXXX) # short, for Ray's socket paths
trap 'jobs -pr | xargs -r kill || true; wait; rm -rf "$scratch"' EXIT

# Usage: await PID LOG COUNT. It returns when so many nodes have said in the log that they are up.
await() {
    local end=$((SECONDS + 300))
    until [ "$(grep -sc 'Ray runtime started' "$2")" = "$3" ]; do
        if ! kill -0 "$1" 2> /dev/null || [ $SECONDS -gt $end ]; then
            echo "Ray did not start:" | cat - "$2" >&2
            exit 1
        fi
        sleep 1
    done
}

# The first machine has the head and a worker, so both take any free ports.
start=(
    env -u NAS_DB -u NAS_TOKEN -u PGPASSWORD PYTHONUNBUFFERED=1 RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S=0
    ray start --block --temp-dir="$scratch"
    --min-worker-port=0 --max-worker-port=0 --dashboard-agent-listen-port=0
)

# Ray's head asks cloud metadata addresses what it runs on, unless its home folder holds a cluster config.
echo '{}' > "$scratch/ray_bootstrap_config.yaml"
HOME=$scratch "${start[@]}" --head --node-ip-address="$ip" --port="$port" --include-dashboard=false \
    --num-cpus=0 --num-gpus=0 --object-store-memory=100000000 &> "$scratch/head.log" &
await $! "$scratch/head.log" 1

# When a node is lost, the others go on.
srun --no-kill --kill-on-bad-exit=0 --wait=0 --export=ALL --cpu-bind=none \
    "${start[@]}" --address="$NAS_RAY" --object-store-memory=2000000000 &> "$scratch/workers.log" &
await $! "$scratch/workers.log" "$SLURM_JOB_NUM_NODES"

nas "$@"
