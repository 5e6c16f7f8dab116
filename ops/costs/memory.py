"""The memory of one forward and backward pass, by following every tensor from birth to death."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from plait.ops.costs.storage import Storage
from plait.ops.costs.tape import Tape, TapeEntry, TapeSpan
from plait.ops.primitives.declaration import intermediate
from plait.ops.sizes import evaluate
from plait.ops.value import Value


@dataclass(frozen=True)
class Footprint:
    """In bytes, without what is resident."""

    retained: Mapping[str, int]
    """What the forward pass leaves for the backward pass, by the path of its first keeper."""
    peak: int
    """The most at any moment: retained tensors, temporaries and gradients."""
    accumulates: bool
    """Whether the weights' gradients are resident, and so no part of the peak."""


def footprint(
    tape: Tape, sizes: Mapping[str, int], resident: Collection[Value], *, accumulates: bool = False
) -> Footprint:
    """`resident` are the arguments that are counted elsewhere, such as weights.

    If the pass `accumulates`, their gradients are resident too, and new ones are added to those.
    """
    run = _Run(tape, sizes, resident)
    run.forward()
    retained = run.retained()
    run.backward(accumulates)
    return Footprint(retained, run.peak, accumulates)


class _Run:
    """Counts references to each block of memory, as an eager framework does."""

    def __init__(self, tape: Tape, sizes: Mapping[str, int], resident: Collection[Value]) -> None:
        self.tape, self.storage = tape, Storage(tape.entries, sizes)
        self.resident, self._arguments = set(resident), set(tape.arguments)
        self.references: Counter[Value] = Counter()
        self.used = self.peak = 0
        self.kept: dict[TapeEntry | TapeSpan, Sequence[Value]] = {}
        self.gradients: dict[Value, Value] = {}

    def forward(self) -> None:
        tape = self.tape
        uses = _uses(tape.entries) + Counter(tape.results)
        self._hold(tape.arguments)
        for span in tape.spans:
            if span.recomputed and span.replayed():
                self.kept[span] = _read_from_outside(span)
                self._hold(self.kept[span])
            self._run(span.entries, uses, keep=not span.recomputed)

    def retained(self) -> dict[str, int]:
        by_path: Counter[str] = Counter()
        for owner, keeper in self.keepers().items():
            path = keeper.node.origin.path if isinstance(keeper, TapeEntry) else keeper.layer or ""
            by_path[path] += self.storage.nbytes(owner)
        return by_path

    def keepers(self) -> dict[Value, TapeEntry | TapeSpan]:
        first: dict[Value, TapeEntry | TapeSpan] = {}
        for keeper, values in self.kept.items():
            for owner in map(self.storage.owner, values):
                if owner not in self.resident:
                    first.setdefault(owner, keeper)
        return first

    def backward(self, accumulates: bool) -> None:
        self.gradients = {root: self._new_like(root) for root in self.tape.roots}
        pending = Counter(value for entry in self.tape.entries for value in _wanting(entry))
        for span in reversed(self.tape.spans):
            if span in self.kept:
                self._replay(span)
            for entry in reversed(span.entries):
                self._differentiate(entry)
                for value in _wanting(entry):
                    pending[value] -= 1
                    if accumulates and value in self.resident and not pending[value]:
                        self._release([self.gradients.pop(value)])

    def _run(self, entries: Iterable[TapeEntry], uses: Counter[Value], *, keep: bool) -> None:
        for entry in entries:
            node, sizes = entry.node, self.storage.sizes
            for output in node.outputs:
                self._hold([output] * (uses[output] + 1))
            scratch = evaluate(entry.declared.forward_scratch(node, entry.needed), sizes)
            kept, passing = self._loop(entry) if entry.body else (entry.kept, scratch)
            self._hold(kept)
            self._touch(passing)
            if keep and kept:
                self.kept[entry] = kept
            else:
                self._release(kept)
            self._release(node.outputs)
            self._release(value for value in node.inputs if value not in self._arguments)

    def _replay(self, span: TapeSpan) -> None:
        inputs, again = self.kept.pop(span), span.replayed()
        rest = span.entries[len(again) :]
        uses = _uses(again) + Counter(value for entry in rest for value in entry.kept)
        self._hold(v for v in inputs if v not in self._arguments for _ in range(uses[v]))
        self._run(again, uses, keep=True)
        for entry in rest:  # What these keep is there without running them.
            self._hold(value for value in entry.kept if value in self._arguments)
            self.kept[entry] = entry.kept
        self._release(inputs)

    def _differentiate(self, entry: TapeEntry) -> None:
        node, nbytes = entry.node, self.storage.nbytes
        given = [self.gradients.pop(y) for y in node.outputs if y in self.gradients]
        if entry.declared.retains_gradients(node):
            self._release(self.kept.pop(entry, ()))
        made = []
        for value in _wanting(entry):
            if entry.declared.passes_gradient and nbytes(value) == nbytes(given[0]):
                self._hold(given)
                made.append((value, given[0]))
            else:
                made.append((value, self._new_like(value)))
        if made:
            self._touch(self._scratch(entry))
        self._release([*given, *self.kept.pop(entry, ())])
        for value, gradient in made:
            earlier = self.gradients.get(value)
            self.gradients[value] = gradient if earlier is None else self._new_like(value)
            self._release([] if earlier is None else [earlier, gradient])

    def _scratch(self, entry: TapeEntry) -> int:
        node, declared, storage = entry.node, entry.declared, self.storage
        if entry.body:
            return footprint(entry.body, storage.sizes, entry.body.arguments).peak
        own = evaluate(declared.scratch(node, entry.needed), storage.sizes)
        # The gradient of an operand that was broadcast is made at full size, and then summed.
        full = storage.shape(node.outputs[0])
        pointwise = node.operation.name in ("multiply", "divide", "subtract", "where")
        spread = pointwise and any(storage.shape(value) != full for value in _wanting(entry))
        return own + storage.nbytes(node.outputs[0]) if spread else own

    def _loop(self, entry: TapeEntry) -> tuple[Sequence[Value], int]:
        """What a loop keeps of all its passes, and what it needs only while it runs."""
        node, body, storage = entry.node, entry.body, self.storage
        assert body
        carried = node.attributes["carried"]
        inner = _Run(body, storage.sizes, ())
        inner.forward()
        owners: Collection[Value] = inner.keepers()
        if owners and node.attributes.get("recompute"):
            owners = body.arguments
        outer = dict(zip(body.arguments[carried:], node.inputs[carried:], strict=True))
        # One pass's result is the next one's argument.
        handed_on = zip(body.arguments[:carried], body.results, strict=False)
        twice = {before for before, after in handed_on if inner.storage.owner(after) in owners}
        each = sum(storage.nbytes(v) for v in owners if v not in outer and v not in twice)
        own = intermediate("uint8", node.attributes.get("length", 1), each)
        stacked = sum(map(storage.nbytes, node.outputs[carried:]))
        passing = inner.peak - sum(map(storage.nbytes, body.arguments))
        return [own, *(outer[v] for v in owners if v in outer)], max(stacked, passing)

    def _new_like(self, value: Value) -> Value:
        gradient = intermediate(value.dtype, *self.storage.shape(value))
        self._hold([gradient])
        return gradient

    def _hold(self, values: Iterable[Value]) -> None:
        for owner in map(self.storage.owner, values):
            if owner not in self.resident:
                self.references[owner] += 1
                if self.references[owner] == 1:
                    self.used += self.storage.nbytes(owner)
        self._touch(0)

    def _release(self, values: Iterable[Value]) -> None:
        for owner in map(self.storage.owner, values):
            if owner not in self.resident:
                self.references[owner] -= 1
                if not self.references[owner]:
                    self.used -= self.storage.nbytes(owner)

    def _touch(self, nbytes: int) -> None:
        self.peak = max(self.peak, self.used + nbytes)


def _uses(entries: Iterable[TapeEntry]) -> Counter[Value]:
    return Counter(value for entry in entries for value in entry.node.inputs)


def _wanting(entry: TapeEntry) -> list[Value]:
    return [x for x, needed in zip(entry.node.inputs, entry.needed, strict=True) if needed]


def _read_from_outside(span: TapeSpan) -> list[Value]:
    made = {value for entry in span.entries for value in entry.node.outputs}
    return [value for value in _uses(span.entries) if value not in made]
