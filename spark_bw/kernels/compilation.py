"""The kernel decorators: Numba's compiler, with a disk cache that works on clusters.

Numba's `cache=True` fails on a read-only install with no home directory and inside a zip, misses edits to a callee
in another file, and numbers its files through an index that concurrent executors can corrupt. Here each compiled
function has a separate file, named by a hash of its sources, its argument types and the CPU.
"""

import hashlib
import logging
import os
import pickle
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from importlib import resources
from pathlib import Path
from typing import TypeVar, cast

import numba
from numba.core import serialize
from numba.core.base import BaseContext
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher

from spark_bw.kernels.pipeline import KernelCompiler

log = logging.getLogger("spark_bw")
Function = TypeVar("Function", bound=Callable[..., object])


@cache
def find_cache_directory() -> Path | None:
    """Returns the first writable cache directory. Cached code is executed, so no other user may have write access."""
    user_id = os.getuid() if hasattr(os, "getuid") else 0
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    for parent in (os.environ.get("NUMBA_CACHE_DIR"), user_cache, tempfile.gettempdir()):
        if parent and os.path.isabs(parent) and os.path.isdir(os.path.dirname(parent)):
            directory = Path(parent, f"spark_bw-{user_id}")
            with suppress(OSError):
                directory.mkdir(mode=0o700, parents=True, exist_ok=True)
                status = directory.lstat()
                is_private = os.name == "nt" or (status.st_uid == user_id and not status.st_mode & 0o022)
                if is_private and os.access(directory, os.W_OK):
                    return directory
    return None


@cache
def _hash_sources(module_name: str) -> str:
    """Hashes the source of a module of this package, and those of the kernel modules that it imports."""
    source = resources.files(__package__).joinpath(f"{module_name}.py").read_bytes()
    imports = re.findall(r"^from spark_bw\.kernels(?:\.(\w+)| import (.+))", source.decode(), re.MULTILINE)
    names = sorted({name.strip() for module, modules in imports for name in (module or modules).split(",")})
    return hashlib.sha256(source + "".join(map(_hash_sources, names)).encode()).hexdigest()


class _DiskCache(NullCache):  # type: ignore[misc]  # Numba is untyped
    def __init__(self, function: Callable[..., object]) -> None:
        self.module_name, self.function_name = function.__module__.rpartition(".")[2], function.__name__

    def find_path(self, signature: object, context: BaseContext) -> Path | None:
        sources = _hash_sources(self.module_name)
        key = repr((sources, numba.__version__, sys.version, str(signature), context.codegen().magic_tuple()))
        directory = find_cache_directory()
        return directory and directory / f"{self.function_name}-{hashlib.sha256(key.encode()).hexdigest()[:24]}"

    def load_overload(self, signature: object, context: BaseContext) -> CompileResult | None:
        """Unlike Numba's cache, skips loading its registries, which takes a second and which no kernel needs."""
        if path := self.find_path(signature, context):
            with suppress(OSError, EOFError, pickle.UnpicklingError):
                return CompileResult._rebuild(context, *pickle.loads(path.read_bytes()))
        return None

    def save_overload(self, signature: object, result: CompileResult) -> None:
        """Writes by an atomic rename, so that no process reads a partial file."""
        if path := self.find_path(signature, result.target_context):
            with suppress(OSError):
                with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
                    file.write(serialize.dumps(result._reduce()))
                os.replace(file.name, path)


@contextmanager
def _lock_path(path: Path | None) -> Iterator[None]:
    """Makes other processes wait for the file at `path` instead of compiling it too. The lock ends with its process."""
    with ExitStack() as cleanup:
        with suppress(OSError, ImportError):  # without locks, each process compiles
            import fcntl

            if path:
                fcntl.flock(cleanup.enter_context(path.with_name(f".{path.name}.lock").open("w")), fcntl.LOCK_EX)
        yield


@cache
def _announce_compilation() -> None:
    log.info("Compiling the kernels for this CPU, which takes a few seconds. They are cached for later runs.")


class _CachedDispatcher(CPUDispatcher):  # type: ignore[misc]
    def compile(self, signature: object) -> object:
        path = self._cache.find_path(signature, self.targetctx)
        if path and path.exists():
            return super().compile(signature)
        _announce_compilation()
        with global_compiler_lock, _lock_path(path):
            return super().compile(signature)


def is_missing_from_cache(function: Callable[..., object], arguments: tuple[object, ...]) -> bool:
    """Returns whether there is a cache, and it lacks the kernel `function` for the types of `arguments`."""
    dispatcher = cast(_CachedDispatcher, function)
    path = dispatcher._cache.find_path(tuple(map(numba.typeof, arguments)), dispatcher.targetctx)
    return path is not None and not path.exists()


def _create_decorator(use_cache: bool, **options: object) -> Callable[[Function], Function]:
    """Returns a compiling decorator. For the type checker, the compiled function keeps its signature."""

    def compile_function(function: Function) -> Function:
        # Kernels allocate nothing, so they need no reference counting (_nrt), which halves the compilation time.
        flags = {"nopython": True, "error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False, **options}
        dispatcher = (_CachedDispatcher if use_cache else CPUDispatcher)(function, {}, flags, KernelCompiler)
        if use_cache:
            dispatcher._cache = _DiskCache(function)
        return cast(Function, dispatcher)

    return compile_function


kernel = _create_decorator(use_cache=True, nogil=True)
# For reductions that Numba should vectorise: sums may be reassociated, while NaN and infinity keep their meaning.
reduction_kernel = _create_decorator(use_cache=True, nogil=True, fastmath={"reassoc", "contract", "nsz"})
# For a function that only kernels call. It is inlined into each caller.
inline_kernel = _create_decorator(use_cache=False, forceinline=True, no_cpython_wrapper=True)
