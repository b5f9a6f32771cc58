"""A Griffe extension that documents attributes whose description is not in a docstring."""

import ast
import json
from typing import Any

import griffe

from spark_bw import options


class AttributeDocs(griffe.Extension):
    def on_attribute_instance(self, *, node: Any, attr: griffe.Attribute, **_: Any) -> None:
        """Uses the description of a `pyspark.ml` Param, or a field's trailing comment, as its docstring."""
        if attr.docstring:
            return
        match getattr(node, "value", None):
            case ast.Call(args=[ast.Constant(attr.name), ast.Constant(str(description)), *_]):
                attr.value = None
            case _:
                description = attr.source.partition("  # ")[2]
        if description:
            attr.docstring = griffe.Docstring(description)

    def on_class_members(self, *, cls: griffe.Class, **_: Any) -> None:
        """Replaces the members of an option class with the defaults and descriptions of its pydantic fields."""
        option_class = getattr(options, cls.name, None) if cls.module.path == options.__name__ else None
        if not hasattr(option_class, "model_fields"):
            return
        for name in list(cls.members):
            cls.del_member(name)
        for name, field in option_class.model_fields.items():
            default = json.dumps(field.default) if isinstance(field.default, str) else repr(field.default)
            docstring = griffe.Docstring(field.description or "")
            cls.set_member(name, griffe.Attribute(name, value=default, docstring=docstring))
