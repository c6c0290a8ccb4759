"""`PhaseChange` beside aihwkit's PCMLikeNoiseModel: python benchmarks/phase_change.py. It needs aihwkit."""

import torch
from aihwkit.inference import PCMLikeNoiseModel
from scipy.stats import ks_2samp

import outlast

analog, reference = outlast.Crossbar().map(torch.nn.Linear(500, 1000)), PCMLikeNoiseModel(g_max=25.0)
torch.manual_seed(1)
print("level, seconds, our mean and deviation, theirs, and the greatest distance between the distributions")
for level in (0, 1, 8, 15):
    for seconds in (0, 3600, 31_536_000):
        analog.crossbar.cells.data.fill_(level / 15)
        ours = outlast.PhaseChange().programmed(analog, seconds).crossbar.cells.detach().flatten()
        target = torch.full_like(ours, 25 * level / 15)
        written = reference.apply_programming_noise_to_conductance(target)
        exponents = reference.generate_drift_coefficients(target)
        theirs = reference.apply_drift_noise_to_conductance(written, exponents, seconds) / 25
        moments = (f"{each:.6f}" for cells in (ours, theirs) for each in (cells.mean(), cells.std()))
        print(level, seconds, *moments, f"{ks_2samp(ours, theirs).statistic:.4f}")
