"""The base of kernels and ambiguity sets."""

import dataclasses
from typing import Any, ClassVar, TypeVar

import jax

from dro_optax._common.arrays import PyTree
from dro_optax.losses.batch.features import in_column_order, pack_lists
from dro_optax.losses.batch.inputs import join_lists

Options = TypeVar("Options")


class PytreeDataclass:
    """A frozen dataclass that is also a pytree, so that its numbers can be traced."""

    static_fields: ClassVar[tuple[str, ...]] = ()
    feature_fields: ClassVar[tuple[str, ...]] = ()  # those that `per_feature` reads

    def __init_subclass__(cls) -> None:
        def flatten(instance: PytreeDataclass) -> tuple[list[Any], tuple[Any, ...]]:
            fields = vars(instance)
            static = {k: v for k, v in fields.items() if k in cls.static_fields or callable(v)}
            children = {
                name: pack_lists(value) if name in cls.feature_fields else join_lists(value)
                for name, value in fields.items()
                if name not in static
            }
            return list(children.values()), (tuple(children), tuple(static.items()))

        def unflatten(layout: tuple[Any, ...], children: Any) -> PytreeDataclass:
            # JAX unflattens with placeholders, which the checks in __init__ would refuse.
            instance = object.__new__(cls)
            vars(instance).update(layout[1], **dict(zip(layout[0], children, strict=True)))
            return instance

        jax.tree_util.register_pytree_node(cls, flatten, unflatten)


def match_columns(options: Options, x: PyTree) -> Options:
    """A set or kernel whose labelled options follow the columns of `x`, as the user gave both."""
    if not isinstance(options, PytreeDataclass) or not dataclasses.is_dataclass(options):
        return options
    changes = {}
    for name in (field.name for field in dataclasses.fields(options)):
        value = getattr(options, name)
        is_labelled = name in options.feature_fields or hasattr(value, "loc")
        matched = in_column_order(name, value, x) if is_labelled else match_columns(value, x)
        if matched is not value:
            changes[name] = matched
    return dataclasses.replace(options, **changes) if changes else options
