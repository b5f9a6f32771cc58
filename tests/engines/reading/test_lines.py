"""Text, FASTA and JSON Lines files."""

import pytest

from tests.engines.reading.inputs import EVENTS_CSV, ONE_STATE_FLAGS, assert_reference_result, write_file

pytestmark = pytest.mark.usefixtures("engine")
VALID_INPUTS = {
    "text with a BOM, CRLF and blank lines": ("a.txt", "\ufeff0  2 \r\n\r\n1", ()),
    "gzipped characters": ("a.txt.gz", "02\n1\n", ("--tokens", "chars")),
    "text in UTF-16": ("a [1].txt", "0 2\r\n1\r\n".encode("utf-16"), ("--encoding", "utf-16")),
    "JSON Lines": ("a.jsonl", '\ufeff{"s": [0, "2"], "n": 1}\r\n\r\n{"s": [1]}\n', ()),
    "JSON arrays": ("a.jsonl", "[0, 2]\n[1]\n", ()),
    "FASTA": ("a.fa", ">a one\r\n0\r\n2\r\n>b\r\n1\r\n", ()),
}
INVALID_INPUTS = {
    "no sequences": (("a.txt", "\n\n"), (), "no sequences"),
    "a table as text": (("a.txt", EVENTS_CSV), (), "looks like a table"),
    "invalid UTF-8 in the head": (("a.txt", "café".encode("cp1252") + b" x"), (), "--encoding"),
    "invalid UTF-8 after the head": (
        ("a.txt", b"a b\n" * 50_000 + b"caf\xe9\n"),
        (),
        "a.txt, line 50001: it is not UTF-8",
    ),
    "text with no spaces": (("a.txt", "ACGTTGCAACGTTGCAACGTA\nTTGCAACGTTGCAACGTAACG\n"), (), "--tokens chars"),
    "truncated JSON": (
        ("a.jsonl", '{"s": [0]}\n\n{"s": [1\n'),
        (),
        "a.jsonl, line 3: it is not a complete JSON record",
    ),
    "measurements in lists": (("a.jsonl", str(list(range(900, 1000)))), (), "--emissions poisson"),
    "empty JSON Lines": (("a.jsonl", "\n"), (), "no sequences"),
}


@pytest.mark.parametrize("case", VALID_INPUTS)
def test_equivalent_inputs_have_the_same_log_likelihood(score, tmp_path, case):
    name, content, flags = VALID_INPUTS[case]
    assert_reference_result(score(write_file(tmp_path / name, content), *flags))


@pytest.mark.parametrize("case", INVALID_INPUTS)
def test_invalid_input_is_rejected_with_its_cause(read_error, tmp_path, case):
    (name, content), flags, message = INVALID_INPUTS[case]
    assert message in read_error(write_file(tmp_path / name, content), *flags)


def test_fasta_ignores_case_and_n_is_missing(train, cli, tmp_path):
    genome = write_file(tmp_path / "a.fna", ">chr1 first\naaNN\nAACC\n>chr2\nccCA\n")
    hmm = train(genome, *ONE_STATE_FLAGS)
    assert hmm.emissions[0].symbols == ["A", "C"] and hmm.training.observations == 12
    cli("decode", tmp_path / "model.json", genome, "--segments", "--output", tmp_path / "out.bed")
    assert (tmp_path / "out.bed").read_text() == "chr1\t0\t8\t0\nchr2\t0\t4\t0\n"
