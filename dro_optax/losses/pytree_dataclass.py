"""The base of kernels and ambiguity sets."""

from typing import Any, ClassVar

import jax

from dro_optax.losses.batch.inputs import join_lists


class PytreeDataclass:
    """A frozen dataclass that is also a pytree, so that its numbers can be traced."""

    static_fields: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        def flatten(instance: PytreeDataclass) -> tuple[list[Any], tuple[Any, ...]]:
            fields = vars(instance)
            static = {k: v for k, v in fields.items() if k in cls.static_fields or callable(v)}
            names = tuple(name for name in fields if name not in static)
            return [join_lists(fields[name]) for name in names], (names, tuple(static.items()))

        def unflatten(layout: tuple[Any, ...], children: Any) -> PytreeDataclass:
            # JAX unflattens with placeholders, which the checks in __init__ would refuse.
            instance = object.__new__(cls)
            vars(instance).update(layout[1], **dict(zip(layout[0], children, strict=True)))
            return instance

        jax.tree_util.register_pytree_node(cls, flatten, unflatten)
