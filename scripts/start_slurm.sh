#!/bin/bash
# A real one-node SLURM for the tests, which listens on loopback only and keeps everything in DIR.
# Debian packages: slurmctld slurmd slurm-client munge. Everyone must be able to enter DIR's parents.
#
#   scripts/start_slurm.sh DIR           then: export ADVATTACK_TEST_SLURM=DIR
#   scripts/start_slurm.sh --stop DIR
set -euo pipefail
PATH=$PATH:/usr/sbin

fail() {
    echo "start_slurm.sh: $*" >&2
    exit 1
}

# Retries a command for up to 20 seconds.
wait_until() {
    for _ in {1..100}; do
        "$@" && return
        sleep 0.2
    done
    return 1
}

node_is_idle() { [[ $(sinfo --noheader --format=%T 2>/dev/null) == idle ]]; }
queue_is_empty() { [[ -z $(squeue --noheader) ]]; }

# A pid file may be stale, and its number may belong to another process by now.
is_running() {
    grep -qszxF "SLURM_CONF=$SLURM_CONF" "/proc/$(cat "$dir/$1.pid" 2>/dev/null)/environ"
}
has_ended() { ! is_running "$1"; }

stop() {
    if is_running slurmctld; then
        scancel --partition=test || true
        wait_until queue_is_empty || true
    fi
    for daemon in slurmd slurmctld munged; do
        if is_running $daemon; then
            kill "$(<"$dir/$daemon.pid")"
            wait_until has_ended $daemon || fail "$daemon does not stop"
        fi
    done
}

write_config() {
    cat >"$SLURM_CONF" <<CONF
ClusterName=advattack-test
SlurmUser=$(id -un)
SlurmdUser=$(id -un)
SlurmctldHost=$node($address)
SlurmctldPort=$1
SlurmdPort=$2
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
# A requeued job waits for its credential to expire, which takes two minutes by default.
AuthInfo=socket=$dir/munge.socket,cred_expire=5

StateSaveLocation=$dir/state
SlurmdSpoolDir=$dir/spool
SlurmctldPidFile=$dir/slurmctld.pid
SlurmctldLogFile=$dir/slurmctld.log
SlurmdPidFile=$dir/slurmd.pid
SlurmdLogFile=$dir/slurmd.log
MailProg=/bin/true
ProctrackType=proctrack/pgid

# Small, so that a few tasks are more than one array holds.
MaxArraySize=3
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
NodeName=$node NodeAddr=$address CPUs=2 RealMemory=4096
PartitionName=test Nodes=ALL Default=YES MaxTime=60
CONF
}

start() {
    for program in munged mungekey slurmctld slurmd sbatch; do
        command -v $program >/dev/null || fail "no $program. Install slurmctld, slurmd, slurm-client and munge"
    done
    [[ $dir =~ ^[[:alnum:]/._-]+$ ]] || fail "slurm.conf cannot name $dir. Use letters, digits and ._-"
    ! is_running slurmctld || fail "a SLURM is already running in $dir"
    [[ ! -d $dir || -z $(ls -A "$dir") || -f $dir/munge.key ]] || fail "$dir holds other files"

    # The daemons bind to whatever the host name resolves to.
    node=$(hostname -s)
    address=$(getent ahostsv4 "$(hostname)" | cut -d' ' -f1 | sort -u) || true
    [[ $address =~ ^127\.[0-9.]+$ ]] || fail "the host name must resolve to one loopback address. See /etc/hosts"

    install -d -m 755 "$dir" "$dir/state" "$dir/spool"
    read -r controller_port node_port < <(python3 -c '
import socket, sys
free = [socket.create_server((sys.argv[1], 0)) for _ in range(2)]
print(*(server.getsockname()[1] for server in free))' "$address")
    write_config "$controller_port" "$node_port"

    trap stop EXIT
    mungekey --create --force --keyfile="$dir/munge.key"
    munged --key-file="$dir/munge.key" --socket="$dir/munge.socket" --seed-file="$dir/munge.seed" \
        --pid-file="$dir/munged.pid" --log-file="$dir/munged.log"
    slurmctld -c
    slurmd -c -N "$node"
    wait_until node_is_idle || fail "the node did not come up. See the logs in $dir"
    trap - EXIT
    echo "export ADVATTACK_TEST_SLURM=$dir"
}

action=start
if [[ ${1:-} == --stop ]]; then
    action=stop
    shift
fi
[[ $# == 1 && $1 != -* ]] || fail "usage: start_slurm.sh [--stop] DIR"
dir=$(realpath -m "$1")
export SLURM_CONF=$dir/slurm.conf
unset "${!SCANCEL_@}" "${!SQUEUE_@}" "${!SINFO_@}" SLURM_CLUSTERS
$action
