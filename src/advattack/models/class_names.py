"""A model's class names, and their matching to a dataset's directory names."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from advattack.data.images import fold_class_name

WORDNET_ID = re.compile(r"n\d{8}")
IMAGENET_CLASSES = 1000


@dataclass(frozen=True)
class ClassNames:
    """The class names in output order."""

    names: tuple[str, ...]
    synonyms: tuple[tuple[str, ...], ...] = ()  # for each class, if there are any

    @classmethod
    def from_descriptions(cls, descriptions: Sequence[str], ids: Sequence[str] | None = None) -> "ClassNames":
        """Parse comma-separated synonyms, such as "tench, Tinca tinca".

        The first synonym is the name. If several classes share it, each gets its entry of `ids` appended.
        """
        ids = ids or [f"class {index}" for index in range(len(descriptions))]
        term_lists = [[term.strip() for term in description.split(",")] for description in descriptions]
        name_counts = Counter(terms[0] for terms in term_lists)
        names = [
            name if name_counts[name] == 1 else f"{name} ({class_id})"
            for (name, *_), class_id in zip(term_lists, ids, strict=True)
        ]
        synonyms = [
            (class_id, description, *terms)
            for class_id, description, terms in zip(ids, descriptions, term_lists, strict=True)
        ]
        return cls(tuple(names), tuple(synonyms))

    @classmethod
    def from_imagenet(cls, subset: str = "imagenet-1k") -> "ClassNames":
        """Return the classes of one of timm's ImageNet subsets, with their WordNet ids as synonyms."""
        from timm.data import ImageNetInfo

        info = ImageNetInfo(subset)
        return cls.from_descriptions(list(info.label_descriptions()), info.label_names())

    def match_name(self, name: str) -> list[int]:
        """Return the indices of the classes that `name` may denote. A name takes precedence over a synonym."""
        if name in self._indices_by_name:
            return [self._indices_by_name[name]]
        key = wordnet_id[0] if (wordnet_id := WORDNET_ID.match(name)) else fold_class_name(name)
        for spelling in (key, key.removesuffix("s"), key.removesuffix("es")):
            for table in self._lookup_tables:
                if spelling in table:
                    return sorted(table[spelling])
        return []

    @cached_property
    def _indices_by_name(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.names)}

    @cached_property
    def _lookup_tables(self) -> list[dict[str, set[int]]]:
        tables: list[dict[str, set[int]]] = []
        for term_lists in ([(name,) for name in self.names], self.synonyms):
            tables.append(table := defaultdict[str, set[int]](set))
            for index, terms in enumerate(term_lists):
                for term in terms:
                    table[fold_class_name(term)].add(index)
        return [dict(table) for table in tables]


def sort_naturally(names: Sequence[str]) -> tuple[str, ...]:
    """Return `names` in the order of timm's dataset readers: case-insensitive, and numbers by value."""

    def get_sort_key(name: str) -> list[int | str]:
        return [int(token) if token.isdecimal() else token for token in re.split(r"(\d+)", name.lower())]

    return tuple(sorted(names, key=get_sort_key))
