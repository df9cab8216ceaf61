"""Types and checks for the agents' settings. A value out of range is refused as it is read."""

from typing import Annotated, Any

from msgspec import Meta

Count = Annotated[int, Meta(ge=0)]
Size = Annotated[int, Meta(ge=1)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
Positive = Annotated[float, Meta(gt=0, le=1e30)]
Weight = Annotated[float, Meta(ge=0, le=1e30)]


def check_arguments(value: Any, key: str) -> None:
    """Refuse arguments that TOML cannot store, such as None or an object."""
    if isinstance(value, dict):
        for name, item in value.items():
            check_arguments(item, f"{key}.{name}")
    elif isinstance(value, list | tuple):
        for item in value:
            check_arguments(item, key)
    elif not isinstance(value, str | int | float):
        raise ValueError(
            f"{key} cannot be {value!r}, since a run stores it as TOML; give the class itself "
            "that argument, as its default or with functools.partial"
        )
