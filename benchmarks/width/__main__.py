"""Every feature beside its best alternative: python benchmarks/width [WORD ...]

Words choose the rows whose names hold any of them. Times are processor time on one thread, in turns that
alternate between the two sides. Peak memory is read from Linux's /proc.
"""

import compileall
import ctypes
import gc
import os
import re
import resource
import sys
import time
import warnings
from pathlib import Path

os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")

import numpy as np
from rows import ROWS

import outlast

SECONDS_A_TURN, SECONDS_A_ROW, FEWEST_TURNS, MOST_TURNS = 0.03, 1.0, 3, 9


def clock():
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def seconds(job, calls=1):
    start = clock()
    for _ in range(calls):
        job()
    return (clock() - start) / calls


def megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def first_call(job):
    """A job's answer, its seconds, and the memory that it adds at its peak."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak so far.
    before, start = megabytes("VmRSS"), clock()
    answer = job()
    spent, peak = clock() - start, megabytes("VmHWM") - before
    return answer() if callable(answer) else answer, spent, peak


def row(name):
    jobs = ROWS[name]()
    answers, first, peaks = zip(*map(first_call, jobs), strict=True)
    if name.startswith("cold"):  # Every call is a first one.
        times = np.array([first, *(list(map(seconds, jobs)) for _ in range(2 * (sum(first) < 10)))])
    else:
        calls = max(round(SECONDS_A_TURN / max(map(seconds, jobs))), 1) if min(first) < SECONDS_A_TURN else 1
        turns = np.clip(int(SECONDS_A_ROW / calls / sum(first)), FEWEST_TURNS, MOST_TURNS)
        times = np.array([[seconds(job, calls) for job in jobs] for _ in range(turns)])
    gains = times[:, 1] / times[:, 0]
    spread = f" ({gains.min():.2f} to {gains.max():.2f})" if len(gains) > 1 else ""
    return [
        name,
        *(f"{float(f'{each:.3g}'):,g}" for each in 1000 * np.median(times, 0)),
        f"{np.median(gains):.2f}{spread}",
        "{:,.0f} / {:,.0f}".format(*peaks) if max(peaks) > 100 else "",
        "" if answers[0] is None else "{:.3f} / {:.3f}".format(*answers),
    ]


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # scikit-learn's fits stop at their limit of epochs, and say so.
    compileall.compile_dir(Path(outlast.__file__).parent, quiet=1)  # As installing it would.
    print("| Job | Outlast, ms | Alternative, ms | Times as fast | Peak MB | Answers |\n" + "|---" * 6 + "|")
    for name in ROWS:
        if any(word in name for word in sys.argv[1:] or [""]):
            print("|", " | ".join(row(name)), "|", flush=True)
