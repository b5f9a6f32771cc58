"""Input and output files: the decisions that both engines share, and the local engine's parsers and writers."""
