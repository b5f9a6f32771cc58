"""The table of file formats."""

import re

import pytest

from spark_bw.engines.local.reading import files as local_files
from spark_bw.engines.spark.reading import files as spark_files
from spark_bw.io.files.formats import FORMATS, infer_format
from spark_bw.options import SourceOptions


@pytest.mark.parametrize(
    ("path", "expected"),
    [("a.TSV.gz", "csv"), ("a.csv.fna", "fasta"), ("a.csv/part-0", "text"), ("a.log", "text"), ("csv", "text")],
)
def test_format_is_inferred_from_the_last_extension(path, expected):
    assert infer_format(path) == expected


def test_each_extension_belongs_to_one_format():
    extensions = [extension for file_format in FORMATS.values() for extension in file_format.extensions]
    assert len(extensions) == len(set(extensions))


def test_format_option_lists_every_format():
    assert set(FORMATS) <= set(re.findall(r"\w+", SourceOptions.model_fields["format"].description))


def test_both_engines_read_every_format():
    assert set(FORMATS) == set(local_files.READERS) == set(spark_files.READERS)
