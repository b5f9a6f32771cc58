"""Numba's compiler pipeline, without the LLVM work that the kernels do not need.

Numba optimizes each function three times and generates its machine code, and repeats both in every caller. Here a
kernel is optimized once, together with the functions that it inlines, which takes half the time.
"""

import llvmlite.binding as llvm
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler


class _KernelLibrary(JITCodeLibrary):  # type: ignore[misc]  # Numba is untyped
    _final_module: llvm.ModuleRef

    def _optimize_functions(self, module: llvm.ModuleRef) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        pass_manager, pass_builder = self._codegen._module_pass_manager()
        pass_manager.run(self._final_module, pass_builder)


class _InlineLibrary(_KernelLibrary):
    def _optimize_final_module(self) -> None:
        """Keeps the code for the callers. What remains to compile is the environment pointer, which Numba sets."""
        self._finalized = True
        self._get_module_for_linking()
        pointers = [str(value) for value in self._final_module.global_variables if "NumbaEnv" in value.name]
        self._final_module = llvm.parse_assembly("\n".join([str(self._codegen._create_empty_module("")), *pointers]))


class KernelCompiler(Compiler):  # type: ignore[misc]
    def define_pipelines(self) -> object:
        state = self.state
        library_class = _InlineLibrary if state.flags.forceinline else _KernelLibrary
        state.library = library_class(state.targetctx.codegen(), state.func_id.func_qualname)
        state.library.enable_object_caching()
        return super().define_pipelines()
