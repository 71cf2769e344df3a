"""From a question to the tokens that a chat model expects."""

import json
from datetime import datetime
from typing import Any, NoReturn

from pullback._files.limits import MAX_QUOTED
from pullback.models._folders import Source, extra


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def _to_json(value: Any, **options: Any) -> str:
    """Jinja's own filter would escape the text for HTML."""
    return json.dumps(value, **{"ensure_ascii": False, **options})


def _is_named(entry: Any) -> bool:
    return isinstance(entry, dict) and isinstance(entry.get("name"), str) and "template" in entry


class Chat:
    """A model's chat template, which is None for a model that only continues text."""

    def __init__(self, source: Source) -> None:
        found = source.read_tokenizer_config()
        self.special_tokens = {
            key: value.get("content") if isinstance(value, dict) else value
            for key, value in found.items()
            if key.endswith("_token") and isinstance(value, str | dict)
        }
        template = found.get("chat_template")
        if isinstance(template, list) and all(map(_is_named, template)):
            template = {entry["name"]: entry["template"] for entry in template}.get("default")
        self.template: str | None = template or None
        for key, text in {**self.special_tokens, "chat_template": template or ""}.items():
            if not isinstance(text, str):
                raise ValueError(
                    f"{key:.200} is no text, in tokenizer_config.json of {source.name}"
                )

    def prompt(self, question: str, system: str | None = None) -> str:
        """The template is someone else's program, so it runs in a sandbox."""
        sandbox = extra("jinja2.sandbox").ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _marks()]
        )
        sandbox.filters["tojson"] = _to_json
        sandbox.globals |= {
            "raise_exception": _refuse,
            "strftime_now": lambda form: f"{datetime.now():{form}}",
        }
        turns = [("system", system)] * (system is not None) + [("user", question)]
        try:
            text: str = sandbox.from_string(self.template).render(
                messages=[{"role": role, "content": content} for role, content in turns],
                add_generation_prompt=True,
                tools=None,
                documents=None,
                **self.special_tokens,
            )
        except Exception as error:  # a template can raise anything
            raise ValueError(f"the chat template failed: {str(error)[:MAX_QUOTED]}") from None
        return text


def _marks() -> type:
    """Some templates mark the answers with `{% generation %}`, which matters only in training."""

    def parse(self: Any, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    return type("Marks", (extra("jinja2.ext").Extension,), {"tags": {"generation"}, "parse": parse})
