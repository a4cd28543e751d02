"""The benchmark goes on where it stopped."""

import json
import subprocess

import benchmark


def test_the_benchmark_resumes_and_retries(tmp_path, monkeypatch):
    mishaps = {"slow": subprocess.TimeoutExpired("", 1), "flaky": subprocess.CalledProcessError(1, "")}
    started = []

    def run(worker, _data, cache, _seconds):
        started.append(worker[0])
        cache.mkdir(parents=True, exist_ok=True)
        if worker[0] in mishaps:
            raise mishaps.pop(worker[0])
        return [{"work": "Step", "who": worker[0], "ms": 2.0, "first_s": 1.0}]

    monkeypatch.setattr(benchmark, "run", run)
    workers, result, statuses = [("slow",), ("rsnet",), ("flaky",)], {"finished": [], "rows": []}, []
    for _ in range(3):
        statuses.append(benchmark.fill(result, workers, tmp_path, tmp_path, minutes=1))
    assert statuses == [3, 1, 0] and started == ["slow", "slow", "rsnet", "flaky", "flaky"]
    rows = json.loads((tmp_path / "benchmark.json").read_text())["rows"]
    # The slow one went on from its compile cache, so it has no cold first call.
    assert [(row["who"], "first_s" in row) for row in rows] == [("slow", False), ("rsnet", True), ("flaky", True)]
