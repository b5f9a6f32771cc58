"""The cost model that divides in-memory work among threads."""

from spark_bw.data.block import Block


def estimate_step_cost(states: int, dimensions: int = 0) -> float:
    """Returns the approximate nanoseconds of the E-step for one step that has `dimensions` real values."""
    return 2 + 0.4 * states + 0.08 * states**2 + (states * (1.5 + 0.25 * dimensions) + dimensions if dimensions else 0)


def estimate_block_cost(block: Block, states: int) -> float:
    """Returns `estimate_step_cost` for one step of `block`."""
    return estimate_step_cost(states, sum(len(channel.values) for channel in block.channels if channel.codes is None))


def split_for_threads(block: Block, states: int) -> list[Block]:
    """Splits `block` into one chunk per job. The split ignores the core count, so sums are equal on any machine."""
    nanoseconds = block.steps * estimate_block_cost(block, states)
    if nanoseconds <= 2e6:
        return [block]
    pair_count = min(nanoseconds / 3e7, block.steps / (64 * states))  # each chunk adds passes over the N x N counts
    chunk_count = 2 * max(1, round(pair_count))
    return block.split_by_steps(max(1, block.steps // chunk_count), least=16 if len(block) >= 32 else 1)
