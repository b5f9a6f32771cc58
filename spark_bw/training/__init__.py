"""The EM loop, the M-step, initialization and model selection. They work on a `Corpus` and import no engine."""
