"""Writes spark_bw/keywords.py from the fields in spark_bw/options.py. Static tools cannot read those fields' types."""

import json
from pathlib import Path
from typing import Annotated, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from spark_bw import options

OUTPUT_PATH = Path(options.__file__).with_name("keywords.py")
HEADER = '''"""The keyword types of the public calls. .ci/generate_keywords.py writes this file from options.py."""

from collections.abc import Iterable, Sequence
from datetime import timedelta
from os import PathLike
from typing import Literal, TypedDict
'''


def format_type(annotation: object) -> str:
    arguments = get_args(annotation)
    if annotation == tuple[str, ...]:
        return "str | Sequence[str]"
    if get_origin(annotation) is Literal:
        return f"Literal{json.dumps(arguments)}"
    if get_origin(annotation) is Annotated:
        return format_type(arguments[0])
    return " | ".join(map(format_type, arguments)) or annotation.__name__.removesuffix("Type")


def format_class(header: str, docstring: str, fields: dict[str, FieldInfo]) -> str:
    source = f'\n\nclass {header}:\n    """{docstring}"""\n\n'
    for name, field in fields.items():
        source += f"    {name}: {field.json_schema_extra['accepts'] or format_type(field.annotation)}\n"
        source += f'    """{field.description}"""\n'
    return source


def generate_source() -> str:
    common = {name: field for name, field in options.INFERENCE_FIELDS.items() if name in options.FIT_FIELDS}
    inference = {name: field for name, field in options.INFERENCE_FIELDS.items() if name not in common}
    # `by` selects the return type, so the overloads of `fit` declare it.
    fit = {name: field for name, field in options.FIT_FIELDS.items() if name not in (*common, "by")}
    retrain = options.RetrainOptions.model_fields
    return HEADER + "".join(
        format_class(f"{name}Keywords({base}, total=False)", docstring, fields)
        for name, base, docstring, fields in (
            ("Input", "TypedDict", "The keywords of every call that reads data.", common),
            ("Inference", "InputKeywords", "The keywords of `HMM.score` and the other queries.", inference),
            ("Fit", "InputKeywords", "The keywords of `fit`.", fit),
            ("Retrain", "FitKeywords", "The keywords of `retrain`.", retrain),
        )
    )


if __name__ == "__main__":
    OUTPUT_PATH.write_text(generate_source())
