"""Checks every call in the package against its annotations. It must be installed before import."""

import warnings
from functools import cache, partial
from typing import Annotated, get_origin, get_type_hints

from beartype import BeartypeConf, beartype
from beartype.door import die_if_unbearable
from beartype.vale import Is
from jaxtyping import install_import_hook, jaxtyped

SETTINGS = BeartypeConf(is_pep484_tower=True)  # as for pyright, an int serves as a float


def install():
    install_import_hook("statmech_jax", f"{__name__}.checked")
    warnings.simplefilter("error")


def checked(function):
    """beartype, which also looks into named tuples. A record may have fields emptied to None."""
    hints = {name: with_fields(hint) for name, hint in function.__annotations__.items()}
    if function.__qualname__.endswith(".__init__"):
        hints = {name: hint and hint | None for name, hint in hints.items()}
    function.__annotations__ = hints
    return beartype(function, conf=SETTINGS)


def with_fields(hint):
    kind = get_origin(hint) or hint
    return named_tuple(kind) if hasattr(kind, "_fields") else hint


@cache
def named_tuple(kind):
    """A hint for it. Its fields must agree with each other in the sizes of their axes."""
    hints = {name: with_fields(hint) | None for name, hint in get_type_hints(kind).items()}

    def has_its_fields(record):
        with jaxtyped("context"):
            for name, hint in hints.items():
                require(getattr(record, name), hint, exception_prefix=f"{kind.__name__}.{name}: ")
        return True

    return Annotated[tuple, Is[lambda record: isinstance(record, kind)] & Is[has_its_fields]]


require = partial(die_if_unbearable, conf=SETTINGS)
