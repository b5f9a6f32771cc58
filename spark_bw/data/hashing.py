"""Content hashes of sequences. They do not depend on the block, the partition or the engine that holds a sequence."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from spark_bw.data.channel import Channel, Symbols
from spark_bw.kernels import runs
from spark_bw.kernels.memory_layout import Array, make_read_only


@dataclass(frozen=True)
class Checksum:
    """An additive, order-independent fingerprint of a set of sequences."""

    sequence_count: int = 0
    hash_sum: int = 0  # modulo 2^64

    def __add__(self, other: "Checksum") -> "Checksum":
        return Checksum(self.sequence_count + other.sequence_count, (self.hash_sum + other.hash_sum) % 2**64)

    def __sub__(self, other: "Checksum") -> "Checksum":
        return self + Checksum(-other.sequence_count, -other.hash_sum)


def mix_bits(keys: Array) -> Array:
    """Applies the SplitMix64 finalizer to uint64 keys."""
    keys = (keys ^ keys >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ keys >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    mixed: Array = keys ^ keys >> np.uint64(31)
    return mixed


def hash_to_uniform(keys: Array, *seeds: int) -> Array:
    """Maps each uint64 key to a pseudo-random number in [0, 1) that depends only on the key and the `seeds`."""
    return (mix_bits(keys ^ np.random.SeedSequence(seeds).generate_state(1, np.uint64)) >> np.uint64(11)) / 2.0**53


def _hash_symbols(dictionary: pa.Array) -> Array:
    """Returns a 53-bit hash of each symbol's text, as a float. A missing symbol hashes as the empty string."""
    text = dictionary.cast(pa.large_string()).fill_null("")
    _, offset_buffer, data = text.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64)[text.offset :][: len(text) + 1].copy()
    hashes = mix_bits(np.diff(offsets).astype(np.uint64))
    runs.hash_runs(make_read_only(np.frombuffer(data or b"", np.uint8)), offsets, hashes)
    return (mix_bits(hashes) >> np.uint64(11)).astype(float)


def hash_sequences(channels: Sequence[Channel], offsets: Array) -> Array:
    """Returns a uint64 hash of each sequence's observations in all `channels`."""
    hashes = mix_bits(np.diff(offsets).astype(np.uint64))
    for channel in channels:
        codes = None if channel.codes is None else make_read_only(channel.codes)
        for row in [_hash_symbols(channel.dictionary)] if isinstance(channel, Symbols) else channel.values:
            runs.hash_values(make_read_only(row), codes, offsets, hashes)
    return hashes
