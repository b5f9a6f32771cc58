"""Orders labelled states so that the labelled paths are possible under the topology."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from spark_bw.data.block import Block, Group
from spark_bw.data.summaries import Array, SymbolSummary
from spark_bw.data.symbols import Vocabulary
from spark_bw.errors import InputError
from spark_bw.options import parse_topology
from spark_bw.training.corpus import Corpus, Task, describe_passes

MAX_SEARCH_NODES = 100_000  # visited by the backtracking search, which is exponential in the worst case


@dataclass(frozen=True)
class LabelDistances:
    """steps[i, j] is the fewest steps from label i to a next label j. The last row counts from a sequence's start."""

    steps: Array

    def __add__(self, other: "LabelDistances") -> "LabelDistances":
        return LabelDistances(np.minimum(self.steps, other.steps))


def _measure_distances(block: Block, vocabulary: Vocabulary) -> LabelDistances:
    channel, label_count = block.labels, len(vocabulary)
    assert channel is not None
    labels = channel.look_up_columns(vocabulary)[channel.codes]
    labelled = np.flatnonzero(labels < label_count)
    sequence_starts = block.offsets[np.searchsorted(block.offsets, labelled, "right") - 1]
    previous = np.append(-1, labelled)[:-1]
    sources = np.where(previous >= sequence_starts, labels[previous], label_count)
    steps = np.full((label_count + 1, label_count), np.inf)
    np.minimum.at(steps, (sources, labels[labelled]), labelled - np.maximum(previous, sequence_starts))
    return LabelDistances(steps)


def _search_order(max_jumps: Array, is_left_to_right: bool) -> list[int] | None:
    """Backtracks over the states in order. Label j may be at most max_jumps[i, j] states from label i."""
    label_count = max_jumps.shape[1]
    jumps = np.where(np.eye(label_count, dtype=bool), np.inf, max_jumps[:-1])
    symmetric = np.minimum(jumps, jumps.T)

    def list_candidates(order: list[int], last_states: Array) -> Iterator[tuple[list[int], Array]]:
        """Yields each extension of `order` by one label. `last_states` has the highest feasible state of each label."""
        is_unassigned = np.ones(label_count, bool)
        is_unassigned[order] = False
        if (last_states[is_unassigned] < len(order)).any():
            return
        is_blocked = np.isfinite(jumps[is_unassigned]).any(0) & is_left_to_right  # a predecessor has no state yet
        for label in np.flatnonzero(is_unassigned & ~is_blocked).tolist():
            yield [*order, label], np.minimum(last_states, len(order) + symmetric[label])

    stack = [list_candidates([], max_jumps[-1] if is_left_to_right else np.full(label_count, np.inf))]
    for _ in range(MAX_SEARCH_NODES):
        if not stack:
            break
        if (candidate := next(stack[-1], None)) is None:
            stack.pop()
        elif len(candidate[0]) == label_count:
            return candidate[0]
        else:
            stack.append(list_candidates(*candidate))
    return None


@describe_passes("Ordering the labels")
def order_labels(corpus: Corpus, group: Group, labels: SymbolSummary, topology: str) -> list[str]:
    """Returns the labels in state order: the first order, lexicographically, in which `topology` allows them."""
    names = [str(symbol) for symbol in labels.symbols.to_pylist()]
    topology_name, max_jump = parse_topology(topology)
    if topology_name == "full" or not names:
        return names
    task = Task(group, partial(_measure_distances, vocabulary=Vocabulary(labels.symbols)))
    (distances,) = corpus.sum_over_blocks([task])
    if (order := _search_order(max_jump * distances.steps, topology_name == "left-to-right")) is None:
        raise InputError(
            f"Found no order of the labels ({', '.join(names[:20])}) in which --topology {topology} allows their "
            f"transitions. Allow longer jumps, as in {topology_name}:{max_jump + 1}, or another topology."
        )
    return [names[index] for index in order]
