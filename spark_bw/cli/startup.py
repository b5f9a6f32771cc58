"""Reduces the start-up time of a command that has its own process. On small input, most of that goes to imports."""

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_GC_THRESHOLD = 100_000  # allocations between collections; imports create many objects and almost no garbage


class _PandasBlocker:
    """An import hook. PyArrow imports pandas to test whether a list is a Series, and accepts that it is missing."""

    @staticmethod
    def find_spec(name: str, *_: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError("spark-bw defers the import of pandas; see `import_pandas`.", name=name)


def import_pandas() -> None:
    """Undoes the deferral. Spark needs pandas, and so does PyArrow to convert a timestamp in nanoseconds."""
    if _PandasBlocker in sys.meta_path:
        sys.meta_path.remove(_PandasBlocker)
        import pyarrow as pa

        pa.nulls(0).to_pandas()  # makes PyArrow look for pandas again


@contextmanager
def reduce_startup_time() -> Iterator[None]:
    """PyArrow does not recognize pandas objects afterwards, so the process should end with the command."""
    atexit.register(gc.freeze)  # the interpreter would traverse every module's objects several times as it exits
    thresholds = gc.get_threshold()
    gc.set_threshold(_GC_THRESHOLD)
    sys.meta_path.insert(0, _PandasBlocker)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
        with suppress(ValueError):  # `import_pandas` has removed it
            sys.meta_path.remove(_PandasBlocker)
