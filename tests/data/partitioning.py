"""Builds corpora with a given partitioning, without Spark."""

from functools import reduce
from itertools import pairwise
from operator import add

from spark_bw.data.statistics import compute_statistics
from spark_bw.engines.dataset import open_dataset
from spark_bw.io.request import Request
from spark_bw.training.corpus import MemoryCorpus, finalize_statistics


def build_corpus(sequences, split_indices, family):
    """Packs and deduplicates each partition separately, as Spark's tasks do."""
    request = Request.from_training_keywords({"emissions": family}, table=False)
    bounds = pairwise([0, *split_indices, len(sequences)])
    blocks = [open_dataset(sequences[begin:end], request).block for begin, end in bounds]
    statistics = reduce(add, map(compute_statistics, blocks))
    return MemoryCorpus([block.merge_duplicates() for block in blocks], finalize_statistics({None: statistics}), 2, 1)
