"""A shorter way through Numba's compiler, which halves the time that a kernel takes.

Numba optimises each function three times and makes machine code of it, and then again as a part of
each caller. Here a *helper*, which only kernels call, stays plain LLVM IR, and a kernel is
optimised once with all its helpers in it.
"""

from collections.abc import Callable
from functools import cache, wraps
from inspect import Parameter, signature
from typing import Any

import numpy as np
from llvmlite import binding as llvm
from numba import types
from numba.core import compiler, ir
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler_machinery import FunctionPass, register_pass
from numba.core.registry import cpu_target
from numba.core.untyped_passes import IRProcessing
from numba.extending import intrinsic

# These serve features that no kernel uses, such as closures, `with` and array expressions.
_IDLE_PASSES = {
    *("with_lifting", "inline_closure_likes", "inline_inlinables", "inline_overloads"),
    *("rewrite_semantic_constants", "dead_branch_prune", "nopython_rewrites"),
    *("find_literally", "literal_unroll", "LiteralPropagation"),
}


class _KernelCode(JITCodeLibrary):  # type: ignore[misc]
    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        """With no reference counts to prune, Numba's first round over the module is idle too."""
        options = llvm.create_pipeline_tuning_options(speed_level=2)
        options.loop_vectorization, options.loop_unrolling = True, False
        builder = llvm.create_pass_builder(self._codegen._tm, options)
        builder.getModulePassManager().run(self._final_module, builder)


class _HelperCode(_KernelCode):
    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


@register_pass(mutates_CFG=False, analysis_only=False)
class _PlainBuiltins(FunctionPass):  # type: ignore[misc]
    """Numba compiles a whole function for each use of these with new types."""

    _name = "embertier_plain_builtins"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        for block in state.func_ir.blocks.values():
            for assignment in block.find_insts(ir.Assign):
                if isinstance(name := assignment.value, ir.Global) and name.name in _BUILTINS:
                    name.name, name.value = f"plain_{name.name}", _BUILTINS[name.name]
        return True


class _Remembering:
    """Numba's typing context, which would work out int + int afresh wherever it stands."""

    def __init__(self, context: Any) -> None:
        self._context = context
        self._resolve = cache(
            lambda callee, given: context.resolve_function_type(callee, given, {})
        )

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    def resolve_function_type(self, callee: Any, given: Any, _keywords: Any) -> Any:
        return self._resolve(callee, tuple(given))


_TYPING = _Remembering(cpu_target.typing_context)


class Pipeline(compiler.Compiler):  # type: ignore[misc]
    def define_pipelines(self) -> list[Any]:
        state = self.state
        state.typingctx = _TYPING
        if state.library is None:
            state.library = _KernelCode(state.targetctx.codegen(), state.func_id.func_qualname)
            state.library.enable_object_caching()
        (manager,) = super().define_pipelines()
        manager.passes = [step for step in manager.passes if step[0].name() not in _IDLE_PASSES]
        manager.add_pass_after(_PlainBuiltins, IRProcessing)
        manager.finalize()
        return [manager]


def _plain(kind: Any) -> Any:
    """So that one helper serves all constants."""
    if isinstance(kind, types.BaseTuple):
        return types.Tuple([_plain(part) for part in kind])
    return types.unliteral(kind)


def helper(function: Callable[..., Any], inlined: bool) -> Any:
    """It cannot raise, allocate or call itself."""

    @cache
    def compiled(arguments: tuple[Any, ...]) -> Any:
        flags, contexts = compiler.Flags(), (cpu_target.typing_context, cpu_target.target_context)
        flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
        flags.nrt, flags.error_model, flags.forceinline = False, "numpy", inlined
        code = _HelperCode(contexts[1].codegen(), function.__name__)
        return Pipeline(*contexts, code, arguments, None, flags, {}).compile_extra(function)

    @wraps(function)
    def typed(_: Any, *given: Any) -> Any:
        result = compiled(tuple(map(_plain, given)))

        def lower(context: Any, builder: Any, taken: Any, values: Any) -> Any:
            context.add_linking_libs([result.library])
            callee = context.declare_function(builder.module, result.fndesc)
            call = builder, callee, taken.return_type, taken.args, values
            return context.call_conv.call_function(*call, () if inlined else ("noinline",))[1]

        return result.signature, lower

    # Numba reads the parameters from the typer, whose first is its context.
    parameters = Parameter("_", Parameter.POSITIONAL_ONLY), *signature(function).parameters.values()
    vars(typed)["__signature__"] = signature(function).replace(parameters=parameters)
    return intrinsic(typed)


def _least(a: Any, b: Any) -> Any:
    return b if b < a else a


def _most(a: Any, b: Any) -> Any:
    return b if b > a else a


_BUILTINS = {"int": np.int64, "min": helper(_least, True), "max": helper(_most, True)}
