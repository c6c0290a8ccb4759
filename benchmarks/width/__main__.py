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

TURNS = 3


def clock():
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def seconds(job):
    start = clock()
    job()
    return clock() - start


def megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def first_call(job):
    """A job's answer, and the memory that it adds at its peak."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak so far.
    before = megabytes("VmRSS")
    answer = job()
    peak = megabytes("VmHWM") - before
    return answer() if callable(answer) else answer, peak


def row(name):
    jobs = ROWS[name]()
    answers, peaks = zip(*map(first_call, jobs), strict=True)
    times = np.array([list(map(seconds, jobs)) for _ in range(TURNS)])
    gains = times[:, 1] / times[:, 0]
    return [
        name,
        *(f"{each:.2f}" for each in np.median(times, 0)),
        f"{np.median(gains):.2f} ({gains.min():.2f} to {gains.max():.2f})",
        "{:,.0f} / {:,.0f}".format(*peaks) if max(peaks) > 100 else "",
        "" if answers[0] is None else "{:.3f} / {:.3f}".format(*answers),
    ]


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # scikit-learn's fits stop at their limit of epochs, and say so.
    compileall.compile_dir(Path(outlast.__file__).parent, quiet=1)  # As installing it would.
    print("| Job | Outlast, s | Alternative, s | Times as fast | Peak MB | Answers |\n" + "|---" * 6 + "|")
    for name in ROWS:
        if any(word in name for word in sys.argv[1:] or [""]):
            print("|", " | ".join(row(name)), "|", flush=True)
