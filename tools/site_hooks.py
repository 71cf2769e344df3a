"""MkDocs hooks for `make site`: the API reference's menu, and the pages outside docs/."""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parent.parent
ROOT_PAGES = ("CHANGELOG.md", "CONTRIBUTING.md")


def on_config(config: MkDocsConfig) -> None:
    """List the generated reference pages in the order in which their index links to them."""
    index = (ROOT / "docs/api/index.md").read_text("utf-8")
    pages = ["index.md", *re.findall(r"(?m)^\| \[[^]]+\]\(([\w.]+\.md)\)", index)]
    (section,) = (entry for entry in config.nav if "API reference" in entry)
    section["API reference"] = [f"api/{page}" for page in pages]


def on_files(files: Files, config: MkDocsConfig) -> None:
    """On the site, the root's pages sit beside those of docs/, so their links lose that folder."""
    for name in ROOT_PAGES:
        text = (ROOT / name).read_text("utf-8").replace("](docs/", "](")
        files.append(File.generated(config, name, content=text))


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    """Rank the reference higher in searches, and drop the `../` of links to the root's pages."""
    if page.file.src_uri.startswith("api/"):
        page.meta["search"] = {"boost": 2}
    for name in ROOT_PAGES:
        markdown = markdown.replace(f"](../{name}", f"]({name}")
    return markdown
