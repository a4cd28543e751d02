"""The benchmark goes on where it stopped."""

import json
import subprocess
import sys
from pathlib import Path

import benchmark


def test_the_benchmark_resumes_and_retries(tmp_path, monkeypatch):
    mishaps = {"slow": subprocess.TimeoutExpired("", 1), "flaky": subprocess.CalledProcessError(1, "")}
    started = []

    def run(worker, _data, _out, cache, _seconds):
        started.append(worker[0])
        cache.mkdir(parents=True, exist_ok=True)
        if worker[0] in mishaps:
            raise mishaps.pop(worker[0])
        return [{"work": "Step", "who": worker[0], "ms": 2.0, "first_s": 1.0}]

    monkeypatch.setattr(benchmark, "run", run)
    workers, result, statuses = [("slow",), ("rsnet",), ("flaky",)], {"finished": [], "rows": []}, []
    for _ in range(3):
        statuses.append(benchmark.fill(result, workers, tmp_path, tmp_path, minutes=1, jobs=1))
    assert statuses == [3, 1, 0] and started == ["slow", "slow", "rsnet", "flaky", "flaky"]
    rows = json.loads((tmp_path / "benchmark.json").read_text())["rows"]
    # The slow one went on from its compile cache, so it has no cold first call.
    assert [(row["who"], "first_s" in row) for row in rows] == [("slow", False), ("rsnet", True), ("flaky", True)]


def test_no_contender_is_timed_while_another_prepares_or_is_timed(tmp_path):
    script = """
import pathlib, sys
from bench import turns
turns.join(pathlib.Path(sys.argv[1], "lock"))
print("joined", flush=True)
input()
def note(event):
    with open(pathlib.Path(sys.argv[1], "log"), "a") as log:
        print(event, file=log)
note("prepared")
turns.take()
note("start")
note("end")
"""
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": Path(benchmark.__file__).parent}
    workers = [subprocess.Popen([sys.executable, "-c", script, tmp_path], text=True, **options) for _ in range(3)]
    assert [worker.stdout.readline() for worker in workers] == ["joined\n"] * 3
    for worker in workers:
        print(file=worker.stdin, flush=True)
    assert [worker.communicate(timeout=60)[0] for worker in workers] == [""] * 3
    assert (tmp_path / "log").read_text().split() == ["prepared"] * 3 + ["start", "end"] * 3
