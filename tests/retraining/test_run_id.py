import pytest

import spark_bw as bw
from spark_bw.retraining.run_id import expand_template


def test_template_expands_date_offsets_and_refuses_invalid_placeholders():
    assert expand_template("in/{run_id-1d:%Y/%m/%d}/{a,b}-{run_id}", "2027-01-01") == "in/2026/12/31/{a,b}-2027-01-01"
    assert (
        expand_template("{run_id+1w} {run_id-2h}", "nightly__2027-01-01T01:00:00+00:00")
        == "2027-01-08T01:00:00 2026-12-31T23:00:00"
    )
    for template, run_id in (("{run_id-1d}", "seven"), ("{run_id-1x}", "2027-01-01")):
        with pytest.raises(bw.InputError, match=r"run.id"):
            expand_template(template, run_id)
