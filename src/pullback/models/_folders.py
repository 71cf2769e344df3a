"""Finding a model's files, and reading those in JSON."""

import importlib
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partialmethod
from pathlib import Path
from typing import Any

from pullback._files.disk import expand_path
from pullback._files.formats import read_index
from pullback._files.limits import MAX_QUOTED, MAX_TEXT_BYTES, check_size
from pullback.models._config import Config
from pullback.models._stored import Stored, list_tensors
from pullback.models._wordpiece import build_wordpiece

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"


def extra(package: str) -> Any:
    """A package that the `models` extra installs."""
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise ImportError(
            f'this needs {package.partition(".")[0]}: run `pip install ".[models]"` in a clone '
            "of pullback"
        ) from error


def read_text(path: Path, most: int = MAX_TEXT_BYTES) -> str:
    check_size(path, most)
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8: {error}") from None


def read_json(path: Path, optional: bool = False, kind: type = dict) -> Any:
    if optional and not path.exists():
        return {}
    check_size(path)
    try:
        found = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(found, kind):
        raise ValueError(f"{path} holds no JSON {'object' if kind is dict else 'array'}")
    return found


def _bar(shown: bool) -> type:
    """The hub's own bars appear for cached files too, and for a download only on a terminal."""
    bar = extra("tqdm").tqdm
    return type("Bar", (bar,), {"__init__": partialmethod(bar.__init__, disable=not shown)})


class Source:
    """A folder, or a repository on the hub, whose files are downloaded when they are asked for."""

    def __init__(self, name: str | os.PathLike[str]) -> None:
        self.name, self.folder = os.fspath(name), expand_path(name).absolute()
        self.is_remote, self._fetched = not self.folder.is_dir(), set[str]()
        if self.folder.is_file():
            raise NotADirectoryError(f"{name} is a file; name the folder that holds config.json")
        if self.is_remote and not (
            isinstance(name, str) and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name)
        ):
            raise FileNotFoundError(f"there is no folder {name}")

    def fetch(self, *names: str) -> Path:
        """The folder, with those of these small files that the model has."""
        if self.is_remote and not self._fetched.issuperset(names):
            revision = self.folder.name if self._fetched else None  # all files are of one commit
            with self._hub() as hub:
                found = hub.snapshot_download(
                    self.name,
                    revision=revision,
                    allow_patterns=[*names, "config.json"],  # the hub warns if none matches
                    tqdm_class=_bar(shown=False),
                )
            self.folder, self._fetched = Path(found), self._fetched.union(names)
        return self.folder

    def read_config(self) -> Config:
        folder = self.fetch("config.json", "generation_config.json", INDEX)
        if not (folder / "config.json").is_file():
            raise FileNotFoundError(f"{self.name} has no config.json")
        return Config(read_json(folder / "config.json"))

    def _read_optional(self, *names: str) -> dict[str, Any]:
        """The options in these files. Later ones win."""
        folder = self.fetch(*names)
        return {k: x for name in names for k, x in read_json(folder / name, optional=True).items()}

    def read_generation_config(self) -> dict[str, Any]:
        return self._read_optional("generation_config.json")

    def read_tokenizer_config(self) -> dict[str, Any]:
        found = self._read_optional("special_tokens_map.json", "tokenizer_config.json")
        path = self.fetch("chat_template.jinja") / "chat_template.jinja"
        return found | {"chat_template": read_text(path)} if path.exists() else found

    def list_tensors(self) -> dict[str, Stored]:
        return {key: x for path in self._fetch_weights() for key, x in list_tensors(path).items()}

    def _fetch_weights(self) -> list[Path]:
        names, _ = [WEIGHTS], self.fetch(INDEX)
        if not (self.folder / WEIGHTS).is_file() and (self.folder / INDEX).is_file():
            names = sorted(set(read_index(self.folder / INDEX).values()))
        for name in names:
            if self.is_remote:  # one at a time in this thread, so that Ctrl-C stops it
                with self._hub(name) as hub:
                    bar = _bar(
                        shown=not extra("huggingface_hub.utils").are_progress_bars_disabled()
                    )
                    hub.hf_hub_download(self.name, name, revision=self.folder.name, tqdm_class=bar)
            if not os.path.isfile(self.folder / name):
                raise FileNotFoundError(f"{self.name} has no {name:.200}")
        return [self.folder / name for name in names]

    @contextmanager
    def _hub(self, file: str | None = None) -> Iterator[Any]:
        hub = extra("huggingface_hub")
        try:
            yield hub
        except Exception as error:  # its HTTP client has error types of its own
            what = f"{file} of {self.name}" if file else f"{self.name} is no folder, and it"
            cause = " ".join(str(error).split())
            raise OSError(f"{what} cannot be downloaded: {cause}") from error

    @cached_property
    def tokenizer(self) -> Any:
        tokenizers, path = extra("tokenizers"), self.fetch("tokenizer.json") / "tokenizer.json"
        if not path.is_file():
            if not (path := self.fetch("vocab.txt") / "vocab.txt").is_file():
                raise FileNotFoundError(f"{self.name} has no tokenizer.json, and no vocab.txt")
            options = Config(self._read_optional("config.json") | self.read_tokenizer_config())
            added = Config(self._read_optional("added_tokens.json"))
            return build_wordpiece(tokenizers, read_text(path), options, added)
        text = read_text(path, 10 * MAX_TEXT_BYTES)  # a large vocabulary takes tens of megabytes
        try:
            tokenizer = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # it raises nothing more specific
            raise ValueError(f"cannot read {path}: {str(error)[:MAX_QUOTED]}") from None
        tokenizer.no_truncation()  # the file may keep these from training
        tokenizer.no_padding()
        return tokenizer
