"""Finding a model's files, and reading those in JSON."""

import importlib
import json
import os
import re
from pathlib import Path
from typing import Any


def extra(package: str) -> Any:
    """A package that the `models` extra installs."""
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise ImportError(
            f'this needs {package.partition(".")[0]}: run `pip install ".[models]"` in a clone '
            "of pullback"
        ) from error


def read_json(path: Path, optional: bool = False) -> dict[str, Any]:
    if optional and not path.exists():
        return {}
    try:
        found = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(found, dict):
        raise ValueError(f"{path} holds no JSON object")
    return found


class Source:
    """A folder, or a repository on the hub, whose files are downloaded when they are asked for."""

    def __init__(self, name: str | os.PathLike[str]) -> None:
        self.name, self.folder = os.fspath(name), Path(name).expanduser()
        self.is_remote = not self.folder.is_dir()
        if self.folder.is_file():
            raise NotADirectoryError(f"{name} is a file; name the folder that holds config.json")
        if self.is_remote and not (
            isinstance(name, str) and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name)
        ):
            raise FileNotFoundError(f"there is no folder {name}")

    def fetch(self, *patterns: str) -> Path:
        """The folder, with the files that match."""
        if self.is_remote:
            hub = extra("huggingface_hub")
            try:
                self.folder = Path(hub.snapshot_download(self.name, allow_patterns=list(patterns)))
            except Exception as error:  # the hub's HTTP client has error types of its own
                cause = " ".join(str(error).split())
                raise OSError(
                    f"{self.name} is no folder, and cannot be downloaded: {cause}"
                ) from error
        return self.folder

    def tokenizer(self) -> Any:
        tokenizers, path = extra("tokenizers"), self.fetch("tokenizer.json") / "tokenizer.json"
        if not path.is_file():
            raise FileNotFoundError(f"{self.name} has no tokenizer.json")
        try:
            tokenizer = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # it raises nothing more specific
            raise ValueError(f"cannot read {path}: {error}") from None
        tokenizer.no_truncation()  # the file may keep these from training
        tokenizer.no_padding()
        return tokenizer
