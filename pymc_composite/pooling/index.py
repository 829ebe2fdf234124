"""The names by which weights refer to clues."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from functools import cached_property
from numbers import Number
from typing import Any

from pymc_composite._data.labels import as_text, require_unique
from pymc_composite.errors import listing


class ClueIndex:
    """The clues of one pool, in order.

    Each entry is a name and, for a clue with a `clue_axis`, the labels of its members. A member
    answers to ``"visits[2]"``, and to its bare label ``2`` where no other clue shares it.
    """

    def __init__(self, entries: Iterable[tuple[Hashable, Sequence[Hashable] | None]]) -> None:
        entries = list(entries)
        require_unique((name for name, _ in entries), "Clue names")
        self.members = dict(entries)
        self.labels: list[Hashable] = []
        self.spans: dict[Hashable, range] = {}
        for name, members in entries:
            start = len(self.labels)
            self.labels += [name] if members is None else [f"{name}[{m}]" for m in members]
            self.spans[name] = range(start, len(self.labels))
        require_unique(self.labels, "Clue labels")

    @classmethod
    def flat(cls, labels: Iterable[Hashable]) -> "ClueIndex":
        """Index clues that have no members."""
        return cls((label, None) for label in labels)

    def __len__(self) -> int:
        return len(self.labels)

    def __contains__(self, key: Hashable) -> bool:
        return self._known_as(key) in self._matches

    def locate(self, key: Hashable) -> range:
        """Give the positions of the clues that `key` names."""
        if key not in self:
            raise ValueError(
                f"The weights name the unknown clue {listing([key])}. Use the names "
                f"{listing(self.labels)}, or pass a plain sequence in that order."
            )
        match, *others = self._matches[self._known_as(key)]
        if others:
            candidates = listing(self.labels[span.start] for span in (match, *others))
            raise ValueError(f"The weight label {key!r} could mean {candidates}. Write it in full.")
        return match

    def split(self, vector: Any) -> dict[Any, Any]:
        """Give each clue the entries of `vector` that belong to its members."""
        return {name: vector[span.start : span.stop] for name, span in self.spans.items()}

    def _known_as(self, key: Hashable) -> Hashable:
        """Give the text for a label, such as a tuple, that a model's coords hold as text."""
        return key if key in self._matches or isinstance(key, Number) else as_text(key)

    @cached_property
    def _matches(self) -> dict[Hashable, list[range]]:
        bare = defaultdict(list)
        for name, members in self.members.items():
            if members is not None:
                for member, i in zip(members, self.spans[name], strict=True):
                    bare[member].append(range(i, i + 1))
        full = {label: [range(i, i + 1)] for i, label in enumerate(self.labels)}
        return {**bare, **full, **{name: [span] for name, span in self.spans.items()}}
