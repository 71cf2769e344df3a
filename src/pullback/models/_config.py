"""A model's config.json."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

T = TypeVar("T")

MAX_LAYERS, MAX_SIZE = 10_000, 2**31 - 1
LARGEST = 1e15  # its square is finite in float32


@dataclass(frozen=True)
class Untrainable:
    """Options that act only in training, and are not implemented."""

    options: tuple[tuple[str, str], ...]

    def refuse_training(self, training: bool) -> None:
        for key, value in self.options * training:
            raise ValueError(
                f"the config's {key}={value:.200} is not implemented; fine-tune in eval mode, or "
                "turn it off in config.json"
            )


class Config(dict[str, Any]):
    """Options by name. Errors name the option."""

    def __missing__(self, key: str) -> NoReturn:
        raise ValueError(f"the config has no {key}")

    def _checked(self, key: str, default: Any, fits: Callable[[Any], bool], kind: str) -> Any:
        """The default stands in for null too."""
        value = default if default is not None and self.get(key) is None else self[key]
        if not fits(value):
            raise ValueError(f"the config's {key}={value!r:.200} is not {kind}")
        return value

    def size(self, key: str, default: int | None = None, least: int = 1) -> int:
        kind = "a positive whole number" if least else "a whole number"
        value: int = self._checked(key, default, lambda x: type(x) is int and x >= least, kind)
        if value > (most := MAX_LAYERS if "layer" in key else MAX_SIZE):
            raise ValueError(f"the config's {key}={value!r:.200} is above the limit of {most:,}")
        return value

    def number(
        self,
        key: str,
        default: float | None = None,
        least: float = 1 / LARGEST,
        most: float = LARGEST,
    ) -> float:
        def fits(x: Any) -> bool:
            return type(x) in (int, float) and least <= x <= most

        return float(self._checked(key, default, fits, f"a number from {least:g} to {most:g}"))

    def fraction(self, key: str, default: float | None = None) -> float:
        return self.number(key, default, 0, 1)

    def flag(self, key: str, default: bool = False) -> bool:
        """Null is false, as in transformers."""
        value = self._checked(key, False, lambda x: x in (True, False), "true or false")
        return bool(value) if key in self else default

    def table(self, key: str) -> "Config":
        return Config(self._checked(key, {}, lambda x: isinstance(x, dict), "an object"))

    def each(self, key: str, read: "Callable[[Config, str], T]") -> list[T]:
        """The items of a list, each checked by `read`, such as `Config.size`."""
        items = self._checked(key, [], lambda x: isinstance(x, list), "a list")
        return [read(Config({key: item}), key) for item in items]

    def text(self, key: str, default: str | None = None) -> str:
        return str(self._checked(key, default, lambda x: isinstance(x, str), "a string"))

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

    def find_untrainable(self, *keys: str) -> "Untrainable":
        """Those of these options of training that are turned on."""
        return Untrainable(tuple((key, repr(self[key])) for key in keys if self.get(key)))

    def refuse(self, key: str, advice: str = "") -> NoReturn:
        raise ValueError(f"the config's {key}={self[key]!r:.200} is not implemented{advice}")
