"""Run each page's Python blocks as a notebook, and keep what is shown to results alone."""

import re
from pathlib import Path

from sphinx.application import Sphinx

_BLOCK = re.compile(r"^```python$", re.MULTILINE)
_HEADER = """---
file_format: mystnb
kernelspec: {name: python3}
---
"""
_SET_UP = Path(__file__).with_name("kernel_set_up.py")
# In what an example printed: the rows and headers of progress bars, and other libraries' warnings.
_NOISE = re.compile(
    r"^ +(?:.*[━─].*|Step +Grad.*|Progress +Draw.*|/\S+site-packages/.*Warning: .*\n.*)\n(?: *\n)*",
    re.MULTILINE,
)


def _without_noise(app: Sphinx, page: str, source: list[str]) -> None:
    if page.startswith("gallery/"):
        source[0] = _NOISE.sub("", source[0])


def _as_notebook(app: Sphinx, page: str, source: list[str]) -> None:
    if _BLOCK.search(source[0]):
        hidden = f"```{{code-cell}}\n:tags: [remove-cell]\n{_SET_UP.read_text()}```\n\n"
        cells = _BLOCK.sub("```{code-cell} python", source[0])
        source[0] = _HEADER + hidden + cells


def setup(app: Sphinx) -> dict[str, bool]:
    """Register the extension."""
    app.connect("source-read", _as_notebook)
    app.connect("source-read", _without_noise)
    return {"parallel_read_safe": True}
