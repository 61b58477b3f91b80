"""Iterators that the code above an inner loop makes. A resume makes them again, and reads them forward."""

from __future__ import annotations

from collections.abc import Container, Iterable
from typing import Any

from . import holders
from .holders import Kind, contents_of, kind_of
from .marks import Given, counted
from .sources import Counted


class EpochIterators:
    def __init__(self) -> None:
        # Each with its holder and key.
        self._counted: list[tuple[Any, Any, Counted]] = []
        # Those of earlier epochs, by their identities.
        self._outliving: dict[int, Any] = {}

    def all(self) -> list[Counted]:
        return [counter for _, _, counter in self._counted]

    def end_epoch(self) -> None:
        """One that outlives its epoch cannot be read forward from that epoch's start, so its count ends."""
        for holder, key, counter in self._counted:
            if contents_of(holder).get(key) is counter:
                holders.put(holder, key, counter.iterator)
        self._counted = []

    def begin_epoch(self, objects: Iterable[Any]) -> None:
        values = (value for holder in objects for value in contents_of(holder).values())
        self._outliving = {id(value): value for value in values if kind_of(value) is Kind.ITERATOR}

    def count_new(self, scopes: dict[str, Any], known: Container[int], given: Given) -> None:
        """In the script's variables, and in the attributes of its own objects, such as a prefetcher."""
        places = [(scope, path, "") for path, scope in scopes.items()]
        for path, scope in scopes.items():
            for name, value in contents_of(scope).items():
                if kind_of(value) is Kind.OBJECT and holders.is_own_class(type(value)):
                    places.append((value, path + name, "."))
        made: dict[int, Counted] = {}
        for holder, path, dot in places:
            for name, value in contents_of(holder).items():
                if kind_of(value) is not Kind.ITERATOR or id(value) in known or id(value) in self._outliving:
                    continue
                if not given.ignores(place := f"{path}{dot}{name}"):
                    counter = counted(value, place, made)
                    if counter is not value:
                        holders.put(holder, name, counter)
                        self._counted.append((holder, name, counter))
