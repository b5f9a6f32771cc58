"""Writes synthetic_sessions.txt and synthetic_events.csv: web shop sessions sampled from `SHOP_MODEL`."""

from pathlib import Path

import numpy as np

import spark_bw as bw

PAGES = ["home", "category", "search", "results", "product", "reviews", "cart", "address", "payment", "help", "returns"]
SHOP_MODEL = {
    "format_version": 1,
    "states": ["browsing", "comparing", "buying", "asking"],
    "start": [0.75, 0.17, 0.02, 0.06],
    "transitions": [
        [0.74, 0.18, 0.01, 0.02],
        [0.12, 0.74, 0.09, 0.01],
        [0.02, 0.05, 0.73, 0.02],
        [0.08, 0.02, 0.01, 0.74],
    ],
    "end": [0.05, 0.04, 0.18, 0.15],
    "emissions": [
        {
            "family": "categorical",
            "symbols": PAGES,
            "probabilities": [
                [0.25, 0.35, 0.17, 0.15, 0.06, 0.00, 0.01, 0.00, 0.00, 0.01, 0.00],
                [0.01, 0.03, 0.03, 0.10, 0.53, 0.26, 0.04, 0.00, 0.00, 0.00, 0.00],
                [0.00, 0.00, 0.00, 0.00, 0.05, 0.00, 0.40, 0.28, 0.25, 0.02, 0.00],
                [0.07, 0.00, 0.08, 0.00, 0.00, 0.00, 0.00, 0.00, 0.00, 0.55, 0.30],
            ],
        }
    ],
}
MEAN_DWELL_SECONDS = np.array([8, 30, 55, 20])  # on a page, in each state

if __name__ == "__main__":
    sessions, state_paths = bw.HMM.from_dict(SHOP_MODEL).sample(1500, 200, seed=0, with_states=True)
    lines = [" ".join(pages) + "\n" for pages in sessions]
    Path(__file__).with_name("synthetic_sessions.txt").write_text("".join(lines))

    rng, rows = np.random.default_rng(0), ["user,time,page,seconds,device"]
    for index, (pages, state_path) in enumerate(zip(sessions[:120], state_paths, strict=False)):
        dwell_seconds = rng.normal(MEAN_DWELL_SECONDS[state_path], 2.5).clip(1).round(1)
        timestamps = np.datetime64("2027-01-01T00:00:00") + (index * 700 + np.cumsum(dwell_seconds)).astype(int)
        device = ("phone", "laptop")[index % 2]
        rows += [
            f"u{index % 40},{timestamp},{page},{seconds},{device}"
            for timestamp, page, seconds in zip(timestamps, pages, dwell_seconds, strict=True)
        ]
    Path(__file__).with_name("synthetic_events.csv").write_text("\n".join(rows) + "\n")
