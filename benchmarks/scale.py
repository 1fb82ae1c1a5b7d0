"""The command on many images, and on two workers."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import assets
from benchmarks.harness import show


def run_command(launcher, model, data, out, *arguments, threads=None):
    """Returns the wall time, the peak memory in GB, and the run's summary."""
    command = [sys.executable, *launcher, "-m", "feint", "evaluate", "--data", data, "--out", out]
    command += ["--model", f"{assets.root()}/models/nets.py:{model}", *arguments]
    environment = os.environ | ({"OMP_NUM_THREADS": str(threads)} if threads else {})
    start = time.perf_counter()
    process = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL)
    _, _, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    return seconds, usage.ru_maxrss / 2**20, json.loads((out / "summary.json").read_text())


def images(counts=(500, 5000, 50_000)):
    rows = []
    with tempfile.TemporaryDirectory() as name:
        data = Path(name) / "many.parquet"
        test = pq.read_table(assets.root() / "data/cifar10/test-00000-of-00001.parquet")
        pq.write_table(pa.concat_tables([test] * 10), data, row_group_size=1000)
        for count in counts:
            out, arguments = Path(name) / str(count), ("--attack", "fgsm", "--limit", str(count))
            seconds, memory, summary = run_command([], "cifar10_pgd_trained", data, out, *arguments)
            size = (out / "report.html").stat().st_size / 1e6
            rows.append(
                [
                    count,
                    f"{seconds:.1f}",
                    f"{1000 * summary['seconds'] / count:.2f}",
                    f"{memory:.2f}",
                    f"{size:.2f}",
                ]
            )
    header = ["Images", "Command (s)", "Run, per image (ms)", "Peak GB", "Report (MB)"]
    show("feint evaluate --attack fgsm, with the run folder", header, rows)


def workers(count=500):
    rows, verdicts = [], []
    with tempfile.TemporaryDirectory() as name:
        for size in (1, 2):
            launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={size}"]
            out, data = Path(name) / str(size), assets.root() / "data/cifar10"
            seconds, _, summary = run_command(
                launcher, "cifar10_pgd_trained", data, out, "--limit", str(count), threads=1
            )
            verdicts.append(pq.read_table(out / "records.parquet")["robust"].to_numpy())
            differing = (verdicts[0] != verdicts[-1]).sum()
            rows.append(
                [size, summary["robust"], differing, f"{summary['seconds']:.1f}", f"{seconds:.1f}"]
            )
    header = ["Workers", "Robust", "Verdicts that differ", "Run (s)", "Command (s)"]
    show(f"torchrun, one thread each, auto on {count} images", header, rows)
