#!/bin/bash
# Runs a command on every worker of a Cloud TPU slice, and repeats it when it stops with status 75.
#
#     tools/launch_tpu.sh NAME ZONE rsnet train --data gs://BUCKET/data --workdir gs://BUCKET/run
#
# A pre-empted slice does not come back by itself. Set RECREATE to a command that makes it again and installs rsnet.
set -u
name=${1:?give the name of the TPU} zone=${2:?give its zone}
shift 2
command=$(printf '%q ' "$@" --distributed)

while true; do
    gcloud compute tpus tpu-vm ssh "$name" --zone="$zone" --worker=all --command="$command"
    status=$?
    [[ $status == 0 ]] && exit 0
    state=$(gcloud compute tpus tpu-vm describe "$name" --zone="$zone" --format='value(state)')
    if [[ $state == PREEMPTED && -n ${RECREATE:-} ]]; then
        bash -c "$RECREATE" || exit
    elif [[ $state != READY || $status != 75 ]]; then
        echo "$name is ${state:-gone}, and the command ended with status $status" >&2
        exit "$status"
    fi
    sleep "${RETRY_SECONDS:-30}"
done
