"""Blocks of sequences, their channels and vocabularies, and additive statistics of the data."""
