"""The one call that reruns a paper."""

from outlast.errors import require_choice
from outlast.jobs.jobs import Jobs
from outlast.memory_limits import require_memory
from outlast.papers.bench import PaperConfig, with_kernel_compiled
from outlast.papers.ghosh_tanaka.result import GhoshTanaka
from outlast.papers.lincoln_skrzypek.result import LincolnSkrzypek
from outlast.papers.reproduction import Reproduction

PAPERS: dict[str, type[Reproduction]] = {"ghosh-tanaka": GhoshTanaka, "lincoln-skrzypek": LincolnSkrzypek}
_BYTES_PER_RUN = 500_000


def reproduce(
    paper: str, *, runs: int | None = None, seed: int = 0, steepness: float = 1.0, jobs: Jobs | None = None
) -> Reproduction:
    """Run every experiment of a paper, and test its claims.

    Args:
        paper: "ghosh-tanaka" or "lincoln-skrzypek".
        runs: Independent repeats, at least 8: by default 512 for the first paper and 64 for the second.
        seed: Fixes the data, the first weights and the failures.
        steepness: That of every sigmoid, from 0.1 to 10. It is 1 / θ₀ in Ghosh and Tanaka's equation 12.
        jobs: Workers, progress and resuming.

    >>> reproduce("ghosh-tanaka", runs=32).findings["learning_against_testing"].answer
    'yes'
    """
    require_choice("paper", paper, PAPERS)
    kind = PAPERS[paper]
    settings = PaperConfig(kind.default_runs if runs is None else runs, seed, steepness)
    require_memory(f"the records of {settings.runs:,} runs", settings.runs * _BYTES_PER_RUN)
    with (jobs or Jobs()).start(with_kernel_compiled, settings, {}) as pool:
        return kind(settings, kind.measure(pool, settings))
