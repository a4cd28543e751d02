import json
import os
import subprocess
import sys
from pathlib import Path


def test_every_program_lowers_for_tpu_and_cuda():
    here = Path(__file__).parent
    environment = os.environ | {"PYTHONPATH": str(here.parent)}
    result = subprocess.run(
        [sys.executable, here / "lowering.py"], env=environment, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout.splitlines()[-1])
    assert report["never traced"] == [], f"add a job to lowering.py that calls {report['never traced']}"
    # The accelerator's branches were taken: the scan over steps, the collectives, bfloat16 and the Pallas kernels.
    expected = ["stablehlo.while", "stablehlo.all_reduce", "bf16", *["triton"] * report["with triton"]]
    assert report["programs"]["rsnet.training.loop.compile_steps.<locals>.run"] == expected
