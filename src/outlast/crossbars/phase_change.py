"""Programming noise, drift and read noise, as measured on phase-change memory."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from outlast.copying import copied
from outlast.crossbars.crossbar import require_tiles
from outlast.errors import require_between, require_count

_FULL_MICROSIEMENS, _FIRST_READ_SECONDS, _READ_SECONDS = 25, 20, 250e-9


@dataclass(frozen=True)
class PhaseChange:
    """Cells of phase-change memory, by the fit to measurements that IBM's aihwkit publishes.

    Args:
        noise: The error in programming, as a multiple of the measured one.
        drift: The exponents by which conductances fall with time, likewise.
        read_noise: The 1/f noise that has built up by the time of reading, likewise.
        recalibrates: Whether each output's gain is raised by what its cells have lost on average.

    >>> import outlast, torch
    >>> analog = outlast.Crossbar().map(torch.nn.Linear(40, 30))
    >>> aged = outlast.PhaseChange().programmed(analog, seconds=86_400)
    >>> bool(aged.crossbar.cells.sum() < 0.8 * analog.crossbar.cells.sum())
    True
    """

    noise: float = 1.0
    drift: float = 1.0
    read_noise: float = 1.0
    recalibrates: bool = True

    def __post_init__(self) -> None:
        for name in ("noise", "drift", "read_noise"):
            require_between(name, getattr(self, name), 0)

    def programmed(self, model: nn.Module, seconds: float = 0, seed: int = 0) -> nn.Module:
        """A copy of a mapped model, as a chip holds it some time after it was written.

        Args:
            model: What was written. It stays as it is.
            seconds: Since the first read, which comes 20 seconds after programming.
            seed: Fixes the chip, so that one seed at several times follows the same cells.
        """
        require_tiles(model)
        require_between("seconds", seconds, 0)
        require_count("seed", seed, low=0)
        model, generator = copied(model), torch.Generator().manual_seed(seed)
        for tiles in require_tiles(model).values():
            cells = tiles.cells.data
            normals = torch.randn(3, *cells.shape, generator=generator).to(cells.device)
            written = self._written(cells.float(), normals[0])
            aged = self._aged(cells.float(), written, seconds, normals[1], normals[2])
            if self.recalibrates:
                places, _ = tiles.placement()
                before, after = (tiles.held(each, each).abs().take(places).sum(0) for each in (written, aged))
                tiles.gain.data *= torch.where(after > 0, before / after, 1)
            cells.copy_(aged)
        return model

    def _written(self, target: Tensor, normal: Tensor) -> Tensor:
        microsiemens = 0.26348 + target * (1.9650 - 1.1731 * target)
        return (target + self.noise * microsiemens / _FULL_MICROSIEMENS * normal).clamp(min=0)

    def _aged(
        self, target: Tensor, written: Tensor, seconds: float, fading: Tensor, reading: Tensor
    ) -> Tensor:
        logarithm, age = target.clamp(min=1e-7).log(), _FIRST_READ_SECONDS + seconds
        mean = (0.0244 - 0.0155 * logarithm).clamp(0.049, 0.1)
        spread = (-0.0059 - 0.0125 * logarithm).clamp(0.008, 0.045)
        left = (age / _FIRST_READ_SECONDS) ** (-self.drift * (mean + spread * fading).abs())
        flicker = (0.0088 / written**0.65).clamp(max=0.2) * math.log(0.5 + age / (2 * _READ_SECONDS)) ** 0.5
        return torch.relu(written * left * (1 + self.read_noise * flicker * reading))
