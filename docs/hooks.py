"""Puts the checkout's notebooks into the site, with links that also work in the checkout."""

from pathlib import Path
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.plugins import event_priority
from mkdocs.structure.files import File, Files

NOTEBOOKS = Path(__file__).parents[1] / "notebooks"


@event_priority(50)  # before the plugin that turns notebooks into pages
def on_files(files: Files, config: MkDocsConfig) -> None:
    for path in sorted(NOTEBOOKS.glob("*.ipynb")):
        files.append(File.generated(config, f"notebooks/{path.name}", abs_src_path=str(path)))


def on_page_markdown(markdown: str, **_: Any) -> str:
    """The notebooks lie beside the pages in the checkout, and below them in the site."""
    return markdown.replace("](../notebooks/", "](notebooks/").replace("](../docs/", "](../")
