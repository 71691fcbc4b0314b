"""Read a table's column as targets: classes, however they are spelt, or numbers."""

import math
import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from decimal import Decimal
from typing import Any, Literal
from unicodedata import normalize

import numpy as np
from numpy.typing import NDArray

from frostline.codecs.error_list import ErrorList
from frostline.codecs.tables.cells import whole_characters
from frostline.codecs.tables.table import DataTable
from frostline.codecs.tables.values import NUMBER
from frostline.data.datasets.indexed import ClassLists, IndexedDataset, by_names
from frostline.errors import FormatError, some, warn

TargetKind = Literal["classes", "numbers", "answers", "label sets", "tags"]

_MISSING = re.compile(r"n/?a|nan|<na>|null|none|\?|-|-?inf|#n/a|#[a-z/0]+[!?]", re.IGNORECASE)
_FORMATTED = re.compile(r"[-+]?[$€£¥]?\s?[-+]?\d[\d\s',.]*\s?[%$€£¥]?")
_NO_LABEL = re.compile(r"n/?a|nan|<na>|null|\?|#n/a|#[a-z/0]+[!?]", re.IGNORECASE)
_BOOLEANS = {"false": "0", "true": "1"}
_USUAL_COUNT = 5
_FEW_VALUES, _LONGEST_LABEL, _MOST_FAULTS = 20, 1000, 1000


class TargetColumn:
    """Holds each spelling once, and for each row the number of its spelling."""

    def __init__(self, table: DataTable, column: str, is_listed: bool = False) -> None:
        """If the rows are the items of lists, a rare or odd label is usual, and gets no warning."""
        self._table, self._column, self._is_listed = table, column, is_listed
        spellings, codes, errors, faults = dict[str, int](), array("q"), ErrorList(), 0
        for number, (value,) in enumerate(table.rows([column])):
            if text := self._spelling(value, number):
                codes.append(spellings.setdefault(text, len(spellings)))
            elif (faults := faults + 1) <= _MOST_FAULTS:
                errors.add(
                    f'{table.place(number)}: has no "{column}". Fill it in, or remove the row.'
                )
        errors.require_none()
        self._spellings, self._codes = list(spellings), np.asarray(codes)

    def kind(self) -> TargetKind:
        """Numbers with fractions are measurements if there are many, and whole ones are classes if
        they recur or count up. Anything between has two readings."""
        values = [_number(text) for text in self._spellings]
        numbers = {value for value in values if value is not None}
        words = [text for text, value in zip(self._spellings, values, strict=True) if value is None]
        is_numeric = all(map(_MISSING.fullmatch, words)) and len(numbers) > 1
        are_whole = all(value == int(value) for value in numbers)
        is_mostly_numeric = len(numbers) > max(_FEW_VALUES, 9 * len(words)) and not are_whole
        formatted = [word for word in words if _FORMATTED.fullmatch(word)]
        if formatted and len(numbers) + len(formatted) > max(2, len(self._codes) / 2):
            self._refuse(
                formatted[0],
                "a number with a unit or separators. Write plain numbers, or, if these are "
                "classes, add --task classify",
            )
        if self._column in self._table.class_names or not (is_numeric or is_mostly_numeric):
            return "classes"
        if words:
            self._refuse(words[0], "where the other rows have numbers. Give one, or remove the row")
        are_rare = len(numbers) > len(self._codes) / 2
        if not are_whole and (are_rare or len(numbers) > _FEW_VALUES):
            return "numbers"
        has_gaps = max(numbers) - min(numbers) >= 2 * len(numbers)
        if are_whole and not (are_rare and has_gaps and len(numbers) >= _FEW_VALUES):
            return "classes"
        raise FormatError(
            f'{self._table.source}: "{self._column}" has {len(numbers):,} different numbers, such '
            f"as {', '.join(self._spellings[:3])}, which could be classes or values to estimate. "
            "Choose with --task classify or --task regress."
        )

    def numbers(self) -> NDArray[np.float32]:
        values = []
        for text in self._spellings:
            if (value := _number(text)) is None or abs(value) > 1e38:
                self._refuse(text, "but a regression needs a number. Give one, or remove the row")
            if "," in text and self._table.delimiter != ";" and len(text.partition(",")[2]) == 3:
                self._refuse(text, "whose comma could mark decimals or thousands. Write it without")
            values.append(float(value or 0))
        rounded = np.array(values, np.float32)
        if len({*values}) > 1 and abs(rounded - np.array(values)).max() > 0.01 * np.std(values):
            warn(
                f'{self._table.source}: the numbers in "{self._column}" differ only in digits that '
                "a model's 32-bit numbers do not hold, so they are rounded, and the scores will "
                f"mislead. Subtract {min(values):.15g} from them."
            )
        return rounded[self._codes]

    def dataset(self, read: Callable[[int], Any], known: Sequence[str]) -> IndexedDataset:
        """Return the rows with their classes. `known` has those that labels may stand for."""
        table, (spelt, codes) = self._table, self.classes(known)
        found = by_names(table.source, read, table.place, spelt)
        assert found.labels is not None
        found = replace(found, keys=np.arange(len(table)), labels=found.labels[codes])
        if stored := self.stored_classes():
            is_renamed = bool(known) and set(known).isdisjoint(stored)
            return replace(found.numbered_as(stored), classes=None if is_renamed else stored)
        return found

    def classes(self, known: Sequence[str]) -> tuple[list[str], NDArray[np.int64]]:
        """Return a class's name for each spelling, and each row's spelling. A name in `known` is
        taken as it is, so listing `a` and `A` there keeps them apart."""
        if stored := self.stored_classes():
            return [self._stored_name(text, stored) for text in self._spellings], self._codes
        exact, by_key = set(known), {_key(name): name for name in reversed(known)}
        counts, groups = np.bincount(self._codes), defaultdict[Any, list[str]](list)
        for code in np.argsort(-counts, kind="stable"):
            groups[_key(self._spellings[code])].append(self._spellings[code])
        are_numbers = all(
            _number(normalize("NFKC", group[0])) is not None for group in groups.values()
        )
        names, joined = dict[str, str](), []
        for key, group in groups.items():
            name = by_key.get(key) or _usual_name(key, group, are_numbers)
            names |= {text: text if text in exact else name for text in group}
            others = [text for text in group if text not in exact and _shown(text) != _shown(name)]
            if others and len(group) > 1:
                joined.append(f"{' and '.join(f'''{text!r}''' for text in others[:3])} as {name!r}")
        source = self._table.source
        if joined:
            warn(
                f"{source}: labels that differ only in their spelling are one class, which reads "
                f"{some(joined)}. To keep them apart, list every class in data.classes."
            )
        if not known and len(groups) > max(_FEW_VALUES, len(self._codes) / 2):
            warn(
                f'{source}: "{self._column}" has {len(groups):,} classes in {len(self._codes):,} '
                "rows, which is too few samples to learn them. Check it, or choose with --target."
            )
        spelt = [names[text] for text in self._spellings]
        if not known and not self._is_listed:
            self._note_doubtful(spelt, counts)
        return spelt, self._codes

    def _note_doubtful(self, spelt: Sequence[str], counts: NDArray[np.int64]) -> None:
        """Warn of labels that may be no class, such as a sheet's line of totals."""
        sizes = Counter[str]()
        for name, count in zip(spelt, counts, strict=True):
            sizes[name] += int(count)
        is_well_filled = max(sizes.values()) >= _USUAL_COUNT and len(sizes) <= _FEW_VALUES
        lists = {name: {*map(str.strip, re.split("[|,;]", name))} for name in sizes}
        doubts = {
            "may stand for a missing label": [*filter(_NO_LABEL.fullmatch, sizes)],
            "may list several labels": [
                n for n, own in lists.items() if len(own & sizes.keys()) > 1
            ],
            "occurs only once": [name for name in sizes if is_well_filled and sizes[name] == 1],
        }
        if why := next((why for why, names in doubts.items() if names), None):
            first = int(np.argmax(self._codes == spelt.index(doubts[why][0])))
            warn(
                f'{self._table.place(first)}: "{self._column}" is {doubts[why][0][:60]!r}, which '
                f"{why}, but is read as a class. If it is none, correct or remove such rows."
                + " To read it as a list, add --task multilabel."
                * ("several" in why)
            )

    def stored_classes(self) -> list[str]:
        """Return the names that the file has for the column's numbers, with no two alike."""
        names = dict[str, None]()
        for number, name in enumerate(self._table.class_names.get(self._column, ())):
            names[f"{name} ({number})" if name in names else name] = None
        return list(names)

    def _stored_name(self, text: str, stored: Sequence[str]) -> str:
        if not text.isdecimal() or int(text) >= len(stored):
            self._refuse(text, f"but its classes run from 0 to {len(stored) - 1}. Remove the row")
        return stored[int(text)]

    def _spelling(self, value: Any, number: int) -> str:
        if isinstance(value, list) and len(value) == 1:  # Labelling tools write a list of one.
            (value,) = value
        if isinstance(value, list | dict | bytes):
            raise FormatError(
                f'{self._table.place(number)}: "{self._column}" holds a {type(value).__name__}, '
                "where a class or a number should be. Choose another column with --target."
                + " For several labels, use --task multilabel."
                * isinstance(value, list)
            )
        if value is None or (isinstance(value, float) and math.isnan(value)):
            return ""
        text = str(value).lower() if isinstance(value, bool) else str(value).strip()
        if len(text) > _LONGEST_LABEL:
            raise FormatError(
                f'{self._table.place(number)}: "{self._column}" holds a long text, where a class '
                "or a number should be. Choose another column with --target."
            )
        return whole_characters(text)

    def _refuse(self, spelling: str, why: str) -> None:
        first = int(np.argmax(self._codes == self._spellings.index(spelling)))
        raise FormatError(
            f'{self._table.place(first)}: "{self._column}" is {spelling[:60]!r}, {why}.'
        )


def class_lists(
    table: DataTable,
    column: str,
    lists: Iterable[Sequence[Any]],
    known: Sequence[str],
    names: Sequence[str] = (),
) -> ClassLists:
    """Read each row's list as classes, just as a column is. With `names`, the lists number them."""
    items, sizes, shared = list[Any](), [0], dict[str, str]()
    for own in lists:
        items += (shared.setdefault(one, one) if isinstance(one, str) else one for one in own)
        sizes.append(len(own))
    if not items:
        raise FormatError(f'{table.source}: no row has a label in "{column}". Check the column.')
    bounds = np.cumsum(sizes)
    flat = replace(
        table,
        columns=[column],
        length=len(items),
        read=lambda start, stop: [[one] for one in items[start:stop]],
        place=lambda number: table.place(int(np.searchsorted(bounds, number, "right")) - 1),
        class_names={column: names} if names else table.class_names,
    )
    found = TargetColumn(flat, column, is_listed=True).dataset(lambda _: None, known)
    return ClassLists(found if found.classes else found.numbered_as(known), bounds)


def _number(text: str) -> Decimal | None:
    is_number = NUMBER.fullmatch(text)
    return Decimal(text.replace(",", ".").replace("\u2212", "-")) if is_number else None


def _key(text: str) -> Decimal | str:
    """Return what all spellings of a label have in common."""
    plain = " ".join(normalize("NFKC", normalize("NFKC", text).casefold()).split()).removesuffix(
        "."
    )
    return plain if (number := _number(_BOOLEANS.get(plain, plain))) is None else number


def _usual_name(key: Decimal | str, group: Sequence[str], are_numbers: bool) -> str:
    """Return the commonest spelling, which comes first. Among numbers, 1.0 is called 1."""
    is_whole = isinstance(key, Decimal) and key == int(key) and are_numbers
    if is_whole and (len(group) > 1 or not group[0].isascii() or not group[0].isdecimal()):
        return str(int(key))
    return _shown(group[0])


def _shown(text: str) -> str:
    return normalize("NFC", text)
