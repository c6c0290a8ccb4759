"""What the healthy model computed on a block of rows, kept so that no fault has to compute it again."""

from collections.abc import Sequence

from torch import Tensor

from outlast.campaigns.graph.tape import Tape, Value


class Clean:
    """Every value of a tape, on `count` rows."""

    def __init__(self, tape: Tape, inputs: Sequence[Tensor]) -> None:
        self.count = len(inputs[0])
        self._known = dict(zip(tape.inputs, inputs, strict=True))
        for step in tape.steps:
            self._known.update(zip(step.outputs, step.run(self.whole, self.count), strict=True))

    def whole(self, value: Value) -> Tensor:
        """A value on all the rows. It must not be written to."""
        return self._known[value] if value.constant is None else value.constant

    def read(self, value: Value, rows: Tensor) -> Tensor:
        """A value as it would be for a batch of these rows."""
        if value.constant is not None:
            return value.constant
        if value.rows is not None:
            return value.rows.take(self._known[value], rows)
        # It depends only on the size of the batch, as a range of row numbers does.
        assert value.step is not None
        outputs = value.step.run(lambda source: self.read(source, rows), len(rows))
        return outputs[value.step.outputs.index(value)]

    def grid(self, value: Value, channels: int, inner: int, like: Value | None = None) -> Tensor:
        """A value, broadcast to the shape of `like`, as [rows, outer, channels, inner]."""
        tensor = self.whole(value) if like is None else self.whole(value).expand(self.whole(like).shape)
        return (like or value).layout.first(tensor).reshape(self.count, -1, channels, inner)
