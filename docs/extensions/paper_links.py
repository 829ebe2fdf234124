"""Link each "equation 7" or "Figure 5", in pages and docstrings, to the table of the paper."""

import re

from docutils import nodes
from sphinx.addnodes import pending_xref
from sphinx.application import Sphinx

_TABLE = "paper"
_MENTION = re.compile(r"\b((?:[Ee]quations?|Figures?)\s\d+b?)")
_LEFT_AS_IT_IS = nodes.FixedTextElement, nodes.literal, nodes.title, nodes.reference, pending_xref


def _is_prose(node: nodes.Node | None) -> bool:
    return node is None or (not isinstance(node, _LEFT_AS_IT_IS) and _is_prose(node.parent))


def _link(app: Sphinx, tree: nodes.document) -> None:
    page = app.env.docname
    target = {"refdomain": "std", "reftype": "doc", "reftarget": f"/{_TABLE}", "refdoc": page}
    for text in list(tree.findall(nodes.Text)) if page != _TABLE else []:
        if len(parts := _MENTION.split(text)) > 1 and _is_prose(text):
            pieces: list[nodes.Node] = [nodes.Text(part) for part in parts]
            pieces[1::2] = [
                pending_xref("", nodes.inline("", part), refexplicit=True, **target)
                for part in parts[1::2]
            ]
            text.parent.replace(text, pieces)


def setup(app: Sphinx) -> dict[str, bool]:
    """Register the extension."""
    app.connect("doctree-read", _link)
    return {"parallel_read_safe": True}
