"""All that the release made public, or stored by name, still holds. Additions are allowed.

`surface.json` has every member without a leading underscore, whether or not a page describes it.
"""

import json

import pytest

from tests.release import surface
from tests.release.signatures import signature

SNAPSHOT = json.loads(surface.SNAPSHOT.read_text())


@pytest.mark.parametrize("part", SNAPSHOT)
def test_what_the_release_had_still_holds(part):
    assert SNAPSHOT[part]
    broken = list(surface.broken(SNAPSHOT[part], surface.parts()[part]()))
    assert not broken, "\n".join(broken)


@pytest.mark.parametrize(
    ("later", "holds"),
    [
        (lambda a, b=1, *, c=2: 0, True),
        (lambda a, b=1, new=0, *more, other=0, c=2, **rest: 0, True),
        (lambda a, b=1, c=2: 0, True),
        (lambda a=0, b=1, *, c=2: 0, True),
        (lambda a, b, *, c=2: 0, False),
        (lambda x, b=1, *, c=2: 0, False),
        (lambda a, b=2, *, c=2: 0, False),
        (lambda a, new=0, b=1, *, c=2: 0, False),
        (lambda a, *, b=1, c=2: 0, False),
        (lambda a, /, b=1, *, c=2: 0, False),
        (lambda a, b=1: 0, False),
        (lambda a, b=1, *, c=2, needed: 0, False),
    ],
)
def test_a_signature_may_gain_only_what_old_calls_do_not_notice(later, holds):
    first = signature(lambda a, b=1, *, c=2: 0)
    assert (not list(surface.broken(first, signature(later)))) == holds


def test_names_and_keys_may_be_added_but_not_lost_or_changed():
    old = {"a": {"(keys)": ["x", "y"]}, "b": "Cosine(base=1)", "c": {}}
    assert not list(surface.broken(old, old | {"a": {"(keys)": ["w", "x", "y"]}, "d": {}}))
    assert list(surface.broken(old, {"a": {"(keys)": ["x"]}, "b": "Cosine(lr=1)"})) == [
        "a/(keys): y is gone",
        "b was 'Cosine(base=1)', and is 'Cosine(lr=1)'",
        "c is gone",
    ]
