"""The Spark engine: sessions, input, the distributed corpus, distributed inference and output."""
