"""Generates Click flags from the declared options, and reads config files whose keys are the flags' names."""

import functools
import tomllib
from collections.abc import Callable
from typing import Any, Literal, get_args, get_origin

import click
from pydantic.fields import FieldInfo

from spark_bw.cli.spark_submit import find_distributed_file
from spark_bw.engines import storage
from spark_bw.errors import InputError, suggest_names
from spark_bw.options import Options, TrainOptions, format_flag

OptionValues = dict[str, Any]  # by parameter name, as Click or tomllib parsed them; unset options are absent
CommandFunction = Callable[[OptionValues], int | None]  # returns the exit code, or None for 0

COMMON_FLAGS = (
    click.Option(
        ["--master"],
        metavar="URL",
        help="A Spark master, or sc://HOST for Spark Connect. [default: embedded Spark, if the input needs it]",
    ),
    click.Option(
        ["--config"], metavar="FILE.toml", help="A TOML file with the flags' names as keys. A flag overrides its key."
    ),
    click.Option(["--verbose"], is_flag=True, default=None, help="Show Spark's log, and the traceback of a failure."),
)
input_argument = click.argument("input", nargs=-1)
model_argument = click.argument("model")
overwrite_option = click.option("--overwrite/--no-overwrite", default=None, help="Replace the output if it exists.")
model_version_option = click.option(
    "--model-version",
    metavar="VERSION",
    help="If MODEL is a store: the name, number or run id of the version to load. [default: the current version]",
)
init_option = click.option(
    "--init", metavar="MODEL", help="The initial model: a model file, store or checkpoint. Its zeros are structural."
)


def _build_flag(name: str, field: FieldInfo) -> click.Option:
    """Returns the flag of a declared option. Its default is None, so that it does not override the config file."""
    flag, description = format_flag(name), field.description or ""
    if field.annotation is bool:
        description += " [default: on]" if field.default else ""
        return click.Option([f"{flag}/--no-{flag[2:]}", name], default=None, help=description)
    if field.default not in (None, ()):
        description += f" [default: {field.default}]"
    literal = next((t for t in (field.annotation, *get_args(field.annotation)) if get_origin(t) is Literal), None)
    metavar = f"[{'|'.join(get_args(literal))}]" if literal else field.title
    return click.Option([flag, name], metavar=metavar, help=description, multiple=field.annotation == tuple[str, ...])


def add_engine_flags(function: CommandFunction) -> CommandFunction:
    """Adds the training options that also apply to a command that does not train."""
    for name in ("threads", "engine"):
        flag = _build_flag(name, TrainOptions.model_fields[name])
        function = click.option(*flag.opts, metavar=flag.metavar, help=flag.help)(function)
    return function


def _read_config(path: str, declared_fields: dict[str, FieldInfo]) -> OptionValues:
    """Returns a config file's values for the current command. pydantic converts `declared_fields`; Click the others."""
    uri = find_distributed_file(path) or (path if storage.has_scheme(path) else f"file:{path}")
    if not (uri.startswith("file:") or storage.get_active_session()):
        raise InputError(
            f"--config is read before Spark starts, so it cannot be {uri}. Give a local file; in cluster mode, send "
            "it with spark-submit --files and give its name."
        )
    try:
        content = tomllib.loads(storage.read_file(uri).decode("utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeError) as error:
        raise InputError(f"{path} is not valid TOML in UTF-8: {error}.") from None
    context = click.get_current_context()
    parameters = {str(parameter.name): parameter for parameter in context.command.params if parameter.name != "config"}
    options = {}
    for key, value in content.items():
        if (name := key.replace("-", "_")) not in parameters:
            raise InputError(
                f"{path} has the key {key!r}, which this command does not take. {suggest_names(name, parameters, 60)}"
            )
        if (parameters[name].multiple or parameters[name].nargs == -1) and not isinstance(value, list):
            value = [value]
        options[name] = value if name in declared_fields else parameters[name].type_cast_value(context, value)
    return options


def register_command(group: click.Group, *option_classes: type[Options]) -> Callable[[CommandFunction], click.Command]:
    """Returns a decorator that adds a command to `group`, with a flag for each field of `option_classes`.

    The command's function receives the config file's values, overridden by the flags, after validation.
    """
    declared_fields = {name: field for cls in option_classes for name, field in cls.model_fields.items()}

    def add_command(function: CommandFunction) -> click.Command:
        @functools.wraps(function)
        def invoke_command(config: str | None, **flag_values: object) -> int | None:
            options = _read_config(config, declared_fields) if config else {}
            options |= {name: value for name, value in flag_values.items() if value not in (None, ())}
            for option_class in option_classes:
                option_class.from_mapping(options)
            return function(options)

        command = group.command()(invoke_command)
        command.params += [*(_build_flag(name, field) for name, field in declared_fields.items()), *COMMON_FLAGS]
        return command

    return add_command


def pop_required(options: OptionValues, name: str, description: str) -> Any:
    """Removes and returns an option. Click's `required` would ignore a value in the config file."""
    if name not in options:
        raise InputError(f"Give {format_flag(name)}, {description}.")
    return options.pop(name)
