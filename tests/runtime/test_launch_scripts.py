"""The launch scripts, with stand-ins for Slurm's and Google Cloud's programs."""

import subprocess
from pathlib import Path

import pytest

TOOLS = Path(__file__).parents[2] / "tools"


def launch(folder, script, words, programs, **variables):
    """Runs a script where each of `programs` logs its call and runs its body. Gives the status and the calls."""
    for name, body in programs.items():
        (folder / name).write_text(f'#!/bin/bash\necho "{name} $*" >> calls\n{body}\n')
        (folder / name).chmod(0o755)
    environment = {"PATH": f"{folder}:/usr/bin:/bin", **variables}
    result = subprocess.run([TOOLS / script, *words], cwd=folder, env=environment, check=False)
    return result.returncode, (folder / "calls").read_text().splitlines()


@pytest.mark.parametrize(
    ("srun", "status", "is_requeued"),
    [("exit 0", 0, False), ("exit 1", 1, False), ("exit 75", 75, True), ("kill $PPID; exit 75", 75, False)],
)
def test_slurm_requeues_a_stopped_run_unless_it_was_cancelled(tmp_path, srun, status, is_requeued):
    result = launch(tmp_path, "launch_slurm.sh", ["rsnet", "train"], {"srun": srun, "scontrol": ""}, SLURM_JOB_ID="7")
    assert result == (status, ["srun --wait=120 rsnet train --distributed", *["scontrol requeue 7"] * is_requeued])


@pytest.mark.parametrize(
    ("first_status", "state", "status", "attempts"), [(75, "READY", 0, 2), (1, "READY", 1, 1), (255, "PREEMPTED", 0, 2)]
)
def test_a_tpu_run_is_repeated_after_a_stop_or_a_preemption(tmp_path, first_status, state, status, attempts):
    gcloud = f"if [[ $4 == describe ]]; then echo {state}; elif [[ ! -e ran ]]; then touch ran; exit {first_status}; fi"
    words, programs = ["pod", "zone", "rsnet", "my data"], {"gcloud": gcloud, "create": ""}
    ended, calls = launch(tmp_path, "launch_tpu.sh", words, programs, RECREATE="create", RETRY_SECONDS="0")
    assert ended == status and sum(r"--command=rsnet my\ data --distributed" in call for call in calls) == attempts
    assert ("create " in calls) == (state == "PREEMPTED")
