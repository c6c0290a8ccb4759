"""The one call that reruns a paper."""

from outlast.errors import require_choice
from outlast.jobs.jobs import Jobs
from outlast.memory_limits import require_memory
from outlast.papers.bench import Settings, with_kernel_compiled
from outlast.papers.ghosh_tanaka.result import GhoshTanaka
from outlast.papers.lincoln_skrzypek.result import LincolnSkrzypek
from outlast.papers.reproduction import Reproduction

PAPERS: dict[str, type[Reproduction]] = {"ghosh-tanaka": GhoshTanaka, "lincoln-skrzypek": LincolnSkrzypek}
_BYTES_PER_RUN = 500_000


def reproduce(
    paper: str, *, runs: int | None = None, seed: int = 0, steepness: float = 1.0, jobs: Jobs | None = None
) -> Reproduction:
    """Run every experiment of "ghosh-tanaka" or "lincoln-skrzypek", and test the paper's claims.

    `runs` is the number of independent repeats: by default 512 for the first and 64 for the second.
    `steepness` is that of every sigmoid, 1 / θ₀ in Ghosh and Tanaka's equation 12.

    >>> reproduce("ghosh-tanaka", runs=32).findings["learning_against_testing"].answer
    'yes'
    """
    require_choice("paper", paper, PAPERS)
    kind = PAPERS[paper]
    settings = Settings(kind.default_runs if runs is None else runs, seed, steepness)
    require_memory(f"the records of {settings.runs:,} runs", settings.runs * _BYTES_PER_RUN)
    with (jobs or Jobs()).start(with_kernel_compiled, settings, {}) as pool:
        return kind(settings, kind.measure(pool, settings))
