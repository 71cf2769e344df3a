"""A model's config.json."""

from collections.abc import Mapping
from typing import Any, NoReturn

MOST_LAYERS = 10_000


class Config(dict[str, Any]):
    """Options by name. Errors name the option."""

    def __missing__(self, key: str) -> NoReturn:
        raise ValueError(f"the config has no {key}")

    def size(self, key: str, default: int | None = None) -> int:
        """A positive whole number. The default stands in for null too."""
        value = default if default is not None and self.get(key) is None else self[key]
        if type(value) is not int or value < 1:
            raise ValueError(f"the config's {key}={value!r} is not a positive whole number")
        if "layer" in key and value > MOST_LAYERS:
            raise ValueError(f"the config's {key}={value} is above the limit of {MOST_LAYERS:,}")
        return value

    def heads(self, key: str, width: int) -> int:
        """A number of heads that divides the width."""
        if width % (heads := self.size(key)):
            raise ValueError(f"the config's {key}={heads} does not divide {width}")
        return heads

    def choose(self, key: str, choices: Mapping[str, Any], default: str) -> Any:
        if not isinstance(name := self.get(key, default), str) or name not in choices:
            self.refuse(key, f"; the choices are {', '.join(choices)}")
        return choices[name]

    def require(self, **implemented: Any) -> None:
        """Each of these options must be unset, or have the one value that is implemented."""
        for key, value in implemented.items():
            if self.get(key) not in (None, value):
                self.refuse(key)

    def refuse(self, key: str, advice: str = "") -> NoReturn:
        raise ValueError(f"the config's {key}={self[key]!r:.200} is not implemented{advice}")
