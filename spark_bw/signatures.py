"""Run-time signatures for the calls that take `**options`, so that `help` and notebooks list every keyword."""

import inspect
from collections.abc import Callable, Mapping
from typing import TypeVar

from pydantic.fields import FieldInfo

from spark_bw.keywords import InferenceKeywords, RetrainKeywords
from spark_bw.options import LayoutOptions

Function = TypeVar("Function", bound=Callable[..., object])
_KEYWORD_TYPES = RetrainKeywords.__annotations__ | InferenceKeywords.__annotations__


def expand_keywords(fields: Mapping[str, FieldInfo]) -> Callable[[Function], Function]:
    """Returns a decorator that lists `fields` in a function's signature and docstring, instead of its `**options`."""

    def decorate_function(function: Function) -> Function:
        signature = inspect.signature(function)
        parameters = list(signature.parameters.values())[:-1]
        function.__doc__ = f"{inspect.getdoc(function)}\n\nKeyword Args:"
        for name, field in fields.items():
            if name not in signature.parameters:
                # A layout option that is not set takes its value from the model.
                default = None if field.default == () or name in LayoutOptions.model_fields else field.default
                annotation = _KEYWORD_TYPES[name]
                parameters.append(
                    inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
                )
                function.__doc__ += f"\n    {name}: {field.description}"
        function.__dict__["__signature__"] = signature.replace(parameters=parameters)
        return function

    return decorate_function
