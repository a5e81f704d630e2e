"""The kinds of one part of a model, by the names that a config and a run give them."""

from collections.abc import Callable
from typing import Generic, TypeVar

from latent_ssm.errors import ConfigError

Kind = TypeVar("Kind")
Subclass = TypeVar("Subclass", bound=type)


class Registry(dict[str, type[Kind]], Generic[Kind]):
    def __init__(self, part: str) -> None:
        self.part = part

    def register(self, name: str) -> Callable[[Subclass], Subclass]:
        """A class decorator that makes the class known as `name`."""

        def add(kind: Subclass) -> Subclass:
            self[name.lower()] = kind
            return kind

        return add

    def __missing__(self, name: str) -> type[Kind]:
        raise ConfigError(
            f"Unknown {self.part} {name!r}; expected one of {', '.join(sorted(self))}. For one of "
            "your own, import the module that registers it first."
        )
