"""Stacks: the parameters, priors or EM states of K models, held as one value whose arrays have a leading axis of K."""

from collections.abc import Callable, Sequence
from dataclasses import fields, is_dataclass
from functools import cache
from typing import Any, TypeVar

import numpy as np

from spark_bw.data.summaries import Array
from spark_bw.data.symbols import Vocabulary
from spark_bw.model.parameters import Parameters

Stack = TypeVar("Stack")


@cache
def _list_fields(dataclass_type: type) -> list[str]:
    return [field.name for field in fields(dataclass_type)]


def map_arrays(function: Callable[..., Any], stack: Stack, *others: Stack) -> Stack:
    """Applies `function` to the corresponding arrays of nested tuples and dataclasses. Other values are `stack`'s."""
    result: Any = stack
    if isinstance(stack, np.ndarray):
        result = function(stack, *others)
    elif isinstance(stack, tuple):
        items = [map_arrays(function, *group) for group in zip(stack, *others, strict=True)]
        result = tuple(items) if type(stack) is tuple else type(stack)(*items)
    elif is_dataclass(stack) and not isinstance(stack, type | Vocabulary):
        result = type(stack)(
            **{
                name: map_arrays(function, getattr(stack, name), *[getattr(other, name) for other in others])
                for name in _list_fields(type(stack))
            }
        )
    return result  # type: ignore[no-any-return]


def take_models(stack: Stack, indices: Array) -> Stack:
    return map_arrays(lambda array: array.take(indices, 0), stack)


def get_member(stack: Stack, index: int) -> Stack:
    """Returns one model of a stack, without the leading axis."""
    return map_arrays(lambda array: array[index], stack)


def repeat_model(model: Stack, count: int) -> Stack:
    """Returns a stack of `count` copies of one model."""
    return map_arrays(lambda array: array[None].repeat(count, 0), model)


def concatenate_stacks(stacks: Sequence[Stack]) -> Stack:
    return stacks[0] if len(stacks) == 1 else map_arrays(lambda *arrays: np.concatenate(arrays), *stacks)


def choose_models(mask: Array, if_true: Stack, if_false: Stack) -> Stack:
    """Selects between two stacks. `mask` has an entry for each model, or for each state of each model."""

    def choose_rows(true_array: Array, false_array: Array) -> Array:
        return np.where(mask.reshape(mask.shape + (1,) * (true_array.ndim - mask.ndim)), true_array, false_array)

    return map_arrays(choose_rows, if_true, if_false)


def replace_members(stack: Stack, indices: Array, members: Sequence[Stack]) -> Stack:
    """Returns `stack` with single models at `indices`."""

    def replace_rows(array: Array, *rows: Array) -> Array:
        array = array.copy()
        array[indices] = rows
        return array

    return map_arrays(replace_rows, stack, *members)


def select_stacked_states(stack: Parameters, states: Array) -> Parameters:
    """Returns the stack in which state i of model k is its state states[k, i]. The states have no names."""
    models = np.arange(len(states))[:, None]
    columns = states if stack.end is None else np.column_stack([states, np.full(len(states), stack.states)])
    matrix = stack.transition_matrix[models[..., None], states[..., None], columns[:, None]]
    emissions = map_arrays(lambda array: array[models, states], stack.emissions)
    return Parameters.from_arrays(stack.start[models, states], matrix, emissions)
