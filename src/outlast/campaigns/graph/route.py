"""The fast route: each pair enters the model's tape where its fault does, and leaves when it can."""

from collections import defaultdict
from collections.abc import Sequence

from torch import Tensor, nn

from outlast import calling
from outlast.campaigns.graph.capture import Uncapturable, capture
from outlast.campaigns.graph.clean import Clean
from outlast.campaigns.graph.flow import Course, Flow
from outlast.campaigns.graph.strikes import WeightStrikes, strike_output
from outlast.campaigns.graph.tape import LEADING, Value, memory_of
from outlast.campaigns.outcomes import RAN_PLAINLY, UNUSED
from outlast.campaigns.pairs import Pairs, WeightFlaws
from outlast.campaigns.subject import Subject
from outlast.faults.components import nodes_of
from outlast.faults.targets import Target, require_inside, require_width


class Graph:
    """A captured model, and what it computed on the block of rows that was last loaded."""

    def __init__(self, subject: Subject, watched: Sequence[tuple[str, str]], memory: int) -> None:
        self._model = subject.model
        self._tape = tape = capture(subject.model, subject.answer, subject.inputs, watched)
        self.row_bytes = tape.row_bytes
        if self.row_bytes > memory // 2:
            raise Uncapturable(
                f"it computes {self.row_bytes:,} bytes for one input, too many to keep", self.row_bytes
            )
        # PyTorch fuses its attention layers unless they are watched, and the fused ones overflow differently.
        is_literal = not any(isinstance(module, nn.MultiheadAttention) for module in self._model.modules())
        on_cpu, classifies = calling.tensors(subject.inputs)[0].is_cpu, subject.criterion.picks_highest
        self._course = Course(tape, memory, on_cpu=on_cpu, is_literal=is_literal, classifies=classifies)
        self._views: dict[int, list[Value]] = defaultdict(list)
        for value in dict.fromkeys(value for step in tape.steps + tape.folded for value in step.inputs):
            if value.constant is not None and value.from_weights:
                self._views[memory_of(value.constant)].append(value)
        self._strikes: dict[str, WeightStrikes] = {}
        self._loaded: tuple[Subject, Clean, Tensor] | None = None

    def load(self, block: Subject) -> None:
        """Run the healthy model on a block of rows."""
        self._loaded = None  # Freed first, so that two blocks are never held at once.
        clean = Clean(self._tape, calling.tensors(block.inputs))
        self._loaded = block, clean, block.reference(clean.whole(self._tape.output))

    def run(self, work: Sequence[tuple[Target, WeightFlaws | None, Pairs]], flags: Tensor) -> None:
        """Fill in the flags of pairs on the loaded rows. Those that it cannot follow get RAN_PLAINLY."""
        assert self._loaded is not None
        block, clean, reference = self._loaded

        def finish(pairs: Tensor, rows: Tensor, outputs: Tensor) -> None:
            flags[pairs] = block.flags(outputs, reference[rows], rows)

        flow = Flow(self._course, clean, finish)
        for target, flaws, pairs in work:
            if flaws is None:
                obstacle = self._strike_output(flow, target, pairs)
            else:
                obstacle = self._strike_weight(flow, target, flaws, pairs)
            if obstacle:
                flags[pairs.ids] = obstacle
        flow.flush()
        for declined in flow.declined:
            flags[declined] = RAN_PLAINLY

    def _strike_weight(self, flow: Flow, target: Target, flaws: WeightFlaws, pairs: Pairs) -> int | None:
        if target.name not in self._strikes:
            self._strikes[target.name] = WeightStrikes(self._tape, self._views[memory_of(flaws.stored)])
        if not self._strikes[target.name].uses:
            return UNUSED
        self._strikes[target.name].strike(flow, flaws, pairs)
        return None

    def _strike_output(self, flow: Flow, target: Target, pairs: Pairs) -> int | None:
        if not (taps := self._tape.taps.get((target.site, target.name))):
            return UNUSED
        value, what = taps[0].outputs[0], f"the output of {target.name}"
        if len(taps) > 1 or value.rows != LEADING:
            return RAN_PLAINLY
        nodes = nodes_of(self._model, target.name) if target.site == "node" else None
        require_inside(what, nodes.count if nodes else value.shape.numel(), target.hits)
        require_width(what, value.dtype.itemsize * 8, target.hits)
        strike_output(flow, taps[0], nodes.axis if nodes else None, target.hits, pairs)
        return None
