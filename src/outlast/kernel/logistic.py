"""A sigmoid whose steepness is a setting."""

from torch import Tensor, nn

from outlast.errors import require_positive


class Logistic(nn.Sigmoid):
    """`1 / (1 + exp(-steepness * x))`.

    Args:
        steepness: Above 0. It is 1 / θ₀ in Ghosh and Tanaka's equation 12.
    """

    def __init__(self, steepness: float = 1.0) -> None:
        super().__init__()
        require_positive("steepness", steepness)
        self.steepness = steepness

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(self.steepness * input)

    def extra_repr(self) -> str:
        return f"steepness={self.steepness}"
