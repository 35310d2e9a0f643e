"""The benchmarks' shared method: each contender runs alone, in a new process.

A contender is a function that prepares NumPy inputs and returns the call to time. That call blocks
until its result is ready, and returns a function that describes the result's quality.
"""

import json
import os
import resource
import subprocess
import sys
import time

WARM_SECONDS = 3.0  # Warm runs repeat for about this long, and the fastest counts.
BLAS_THREADS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS")


def seconds_of(call):
    started = time.perf_counter()
    result = call()
    return time.perf_counter() - started, result


def fastest_of(call):
    times = [seconds_of(call)[0]]
    while sum(times) < WARM_SECONDS:
        times.append(seconds_of(call)[0])
    return min(times)


def blas_bound(contender):
    """Mark a peer to be tried on one BLAS thread as well as on all. Its better time counts."""
    contender.thread_counts = (1, os.cpu_count())
    return contender


def once(contender):
    """Mark a contender that is too slow to repeat."""
    contender.thread_counts = (os.cpu_count(),)
    return contender


def main(workloads):
    """Run `{workload: {contender: function}}`. Command-line words choose workloads.

    Those for a card run only when chosen.
    """
    if sys.argv[1:2] == ["--child"]:
        return _measure(workloads[sys.argv[2]][sys.argv[3]])
    for workload, contenders in workloads.items():
        chosen = any(word in workload for word in sys.argv[1:])
        if not chosen and (sys.argv[1:] or workload.startswith("Card")):
            continue
        print(f"\n{workload}\n\n| | Cold | Warm | Ratio | Peak memory | Quality |\n{'|---' * 6}|")
        reference = None
        for name, contender in contenders.items():
            counts = getattr(contender, "thread_counts", (os.cpu_count(),))
            row = min((_spawn(workload, name, n) for n in counts), key=lambda row: row["warm"])
            reference = reference or row["warm"]
            print(
                f"| {name} | {_time(row['cold'])} | {_time(row['warm'])} "
                f"| {row['warm'] / reference:.3g}× | {row['bytes'] / 1e9:.2f} GB "
                f"| {row['quality']} |",
                flush=True,
            )


def _spawn(workload, name, threads):
    # These two pin OpenBLAS to an older, slower kernel.
    slowing = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
    environment = {key: value for key, value in os.environ.items() if key not in slowing}
    environment |= dict.fromkeys(BLAS_THREADS, str(threads))
    command = [sys.executable, sys.argv[0], "--child", workload, name]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def _measure(contender):
    call = contender()
    cold, describe = seconds_of(call)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    # A slow peer that compiles nothing has nothing to warm up, so one run of it is enough.
    warm = cold if hasattr(contender, "thread_counts") and cold > 5 else fastest_of(call)
    print(json.dumps({"cold": cold, "warm": warm, "bytes": peak, "quality": describe()}))


def _time(seconds):
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.9995 else f"{seconds:.3g} s"
