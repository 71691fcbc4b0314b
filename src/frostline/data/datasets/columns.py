"""Choose which of a table's columns are the inputs and which is the target."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from unicodedata import normalize

from frostline.codecs.tables.table import DataTable
from frostline.data.datasets.table_images import holds_images
from frostline.errors import FormatError, some, warn

_INPUTS = ("text", "sentence")
_TARGETS = ("label", "class", "category", "labels", "target")
"""Of several such columns, the one that comes first here is meant."""
_IDENTIFIER = re.compile(
    r"(?i:(.*[ _.-])?(id|idx|index|uid|uuid|guid|no|nr)\.?|#|row|unnamed: [\d.]+|__.*__)"
    r"|.*[a-z]I[dD]"
)
_DATE_OR_LINK = re.compile(r"\d{1,4}[-/.]\d\d?[-/.]\d{1,4}([ T][\d:.+Z APM-]*)?|https?://\S+")
_LONGEST_LABEL, _FEW_ROWS = 60, 200


@dataclass(frozen=True)
class Columns:
    """The columns that were asked for. Those that were not follow from the table."""

    inputs: Sequence[str] = ()
    target: str | None = None
    """Commas may divide this into several."""
    are_required: bool = True
    """If not, they are another table's, and this one may have other names for them."""
    targets: Sequence[str] = ()
    """The target was found to be these columns."""

    @property
    def expected(self) -> list[str]:
        """The names by which a header is known."""
        targets = [self.target, *map(str.strip, self.target.split(","))] if self.target else []
        return [*self.inputs, *targets, *_INPUTS, *_TARGETS]


def choose_columns(table: DataTable, asked: Columns) -> tuple[list[str], str]:
    """Return the columns of the inputs and of the target."""
    inputs, named = named_columns(table, asked)
    target = named or _target(table, inputs)
    require_apart(table, inputs, named_targets(table, asked) or [target])
    inputs = inputs or _inputs(table, target)
    _note_stand_ins(table, asked.inputs, inputs, "--inputs")
    wanted = asked.targets or [*filter(None, [asked.target])]
    _note_stand_ins(table, wanted, [target], "--target")
    return inputs, target


def require_apart(table: DataTable, inputs: Sequence[str], targets: Sequence[str | None]) -> None:
    for both in (name for name in targets if name in inputs):
        raise FormatError(
            f'{table.source}: "{both}" cannot be both an input and the target. Change --inputs '
            "or --target."
        )


def choose_inputs(table: DataTable, asked: Columns) -> list[str]:
    """Return the columns of the inputs, for a table that may have no target."""
    if inputs := _named(table, asked.inputs, "--inputs", asked.are_required):
        return inputs
    inputs = _inputs(table, find_column(table, asked.target or "") or _usual(table, _TARGETS))
    _note_stand_ins(table, asked.inputs, inputs, "--inputs")
    return inputs


def named_columns(table: DataTable, asked: Columns) -> tuple[list[str], str | None]:
    """Return those of the inputs and the target that were asked for, as the table spells them."""
    inputs = _named(table, asked.inputs, "--inputs", asked.are_required)
    return inputs, next(iter(named_targets(table, asked)), None)


def named_targets(table: DataTable, asked: Columns) -> list[str]:
    return _named(table, [*filter(None, [asked.target])], "--target", asked.are_required)


def usual_target(table: DataTable) -> str | None:
    return _usual(table, _TARGETS)


def is_free_text(table: DataTable, name: str) -> bool:
    """Return whether a column holds sentences, and not labels, numbers, names of rows or dates.
    Where there are too few rows for labels to recur, a sentence has several words."""
    if table.kinds[name] != "text" or _is_identifier(table, name) or _is_categorical(table, name):
        return False
    values = table.sample(name)
    has_words = any(len(str(value).split()) > 2 for value in values) or len(values) >= _FEW_ROWS
    return has_words and not _has_dates_or_links(table, name)


def free_texts(table: DataTable) -> list[str]:
    return [name for name in table.columns if is_free_text(table, name)]


def named_column(table: DataTable, name: str, flag: str) -> str:
    return _named(table, [name], flag, True)[0]


def is_image_column(table: DataTable, name: str) -> bool:
    return table.kinds[name] == "image" or (
        _plain(name) not in _INPUTS and holds_images(table, name)
    )


def has_targets(table: DataTable, target: str) -> bool:
    """A contest's test set has no such column, or one that is empty or -1 throughout."""
    name = next(iter(_named(table, [target], "--target", False)), _usual(table, _TARGETS))
    return name is not None and any(str(value) != "-1" for value in table.sample(name))


def _named(table: DataTable, names: Sequence[str], flag: str, is_required: bool) -> list[str]:
    """Return the table's own spellings. A name with commas is a list, unless a column has it."""
    parts = [
        part for name in names for part in ([name] if find_column(table, name) else name.split(","))
    ]
    found = {part: find_column(table, part) for part in parts}
    missing = [part for part, name in found.items() if name is None]
    if missing and is_required:
        raise FormatError(
            f'{table.source}: has no column "{missing[0].strip()}". Its columns are '
            f"{quoted_names(table.columns)}. Name one of them with {flag}."
        )
    return [] if missing else [*dict.fromkeys(filter(None, found.values()))]


def find_column(table: DataTable, name: str) -> str | None:
    if name in table.columns:
        return name
    return next((one for one in table.columns if _plain(one) == _plain(name)), None)


def _usual(table: DataTable, names: Sequence[str], taken: Sequence[str] = ()) -> str | None:
    found = (find_column(table, name) for name in names)
    return next((name for name in found if name and name not in taken), None)


def _target(table: DataTable, inputs: Sequence[str]) -> str:
    if usual := _usual(table, _TARGETS, inputs):
        _note_rivals(table, usual, inputs)
        return usual
    taken = inputs or [_usual(table, _INPUTS) or ""]
    free = [name for name in table.columns if name not in taken and table.kinds[name] != "empty"]
    others = [name for name in free if not _is_identifier(table, name)]
    likely = [name for name in others if name in table.class_names] or [
        name for name in others if table.kinds[name] == "number" or _is_categorical(table, name)
    ]
    likely = [name for name in likely if _varies(table, name)] or likely
    likely = likely or [name for name in others if table.kinds[name] == "list"]
    if not likely and len(others) == 1 and any(taken):
        return others[0]
    if not likely and "image" in table.kinds.values():
        likely = [name for name in others if table.kinds[name] != "image"]
    are_numbers = all(table.kinds[name] == "number" for name in likely)
    several = f", or several: --target {','.join(likely[:12])}" if are_numbers else ""
    return _only(table, likely, "the target", "--target", several)


def _note_rivals(table: DataTable, usual: str, inputs: Sequence[str]) -> None:
    """A `category` often only describes a row, as a product's does beside its review's rating."""
    others = [name for name in table.columns if name != usual and name not in inputs]
    if _plain(usual) != "category":
        others = [name for name in others if _plain(name) == "target"]
    numbers = [name for name in others if table.kinds[name] == "number" and _recurs(table, name)]
    words = [name for name in others if _is_categorical(table, name)]
    if rivals := [n for n in (*words, *numbers) if _plain(n) not in _INPUTS and _varies(table, n)]:
        warn(
            f'{table.source}: "{usual}" is taken as the target, but {quoted_names(rivals)} could '
            "be it too. Choose with --target."
        )


def _inputs(table: DataTable, target: str | None) -> list[str]:
    if usual := _usual(table, _INPUTS, [target or ""]):
        return [usual]
    free = [name for name in table.columns if name != target and table.kinds[name] != "empty"]
    images = [name for name in free if table.kinds[name] == "image"]
    stored = [name for name in images if not isinstance(table.sample(name)[0], str)]
    texts = [
        name for name in free if table.kinds[name] == "text" and not _is_identifier(table, name)
    ]
    most = max((len(table.sample(name)) for name in free), default=0)
    filled = [name for name in texts if len(table.sample(name)) > most / 10]
    texts = [name for name in filled if not _has_dates_or_links(table, name)] or texts
    likely = [*(stored or images), *(name for name in texts if not _is_categorical(table, name))]
    likely = likely or [name for name in free if holds_images(table, name)] or texts
    is_pair = len(likely) == 2 and not images
    pair = f", or both as a pair: --inputs {','.join(likely)}" if is_pair else ""
    return [_only(table, likely, "the input", "--inputs", pair)]


def _only(table: DataTable, likely: Sequence[str], role: str, flag: str, more: str) -> str:
    if len(likely) == 1:
        return likely[0]
    if likely:
        either = " or ".join(f'"{name}"' for name in likely[:12])
        raise FormatError(f"{table.source}: {role} could be {either}. Choose with {flag}{more}.")
    raise FormatError(
        f"{table.source}: has the columns {quoted_names(table.columns)}, and none is clearly "
        f"{role}. Name one with {flag}, or add it."
    )


def _is_categorical(table: DataTable, name: str) -> bool:
    values = map(str, table.sample(name))
    is_short = table.kinds[name] == "text" and max(map(len, values)) <= _LONGEST_LABEL
    return is_short and _recurs(table, name)


def _has_dates_or_links(table: DataTable, name: str) -> bool:
    return all(_DATE_OR_LINK.fullmatch(str(value)) for value in table.sample(name))


def _recurs(table: DataTable, name: str) -> bool:
    values = table.sample(name)
    return len({*map(str, values)}) <= len(values) / 2


def _varies(table: DataTable, name: str) -> bool:
    """A sample can miss a rare class, so this reads on until it finds a second value."""
    values = (str(value).strip().casefold() for (value,) in table.rows([name]))
    first = next(values)
    return any(value != first for value in values)


def _is_identifier(table: DataTable, name: str) -> bool:
    """Such a column has a name like `id` and few repeats, or is the index that pandas writes first
    and without a name, or has no name and counts upwards."""
    values = [str(value) for value in table.sample(name)]
    if name.isdecimal() and len(values) > 2 and all(map(str.isdecimal, values)):
        is_index = name == "1" and not all(map(str.isdecimal, table.columns))
        is_rising = [*map(float, values)] == sorted({*map(float, values)})
        return is_rising or (is_index and not _recurs(table, name))
    return bool(_IDENTIFIER.fullmatch(name)) and not _recurs(table, name)


def _note_stand_ins(table: DataTable, asked: Sequence[str], used: Sequence[str], flag: str) -> None:
    if not asked or _named(table, asked, flag, False):
        return
    if len(asked) != len(used):
        _named(table, asked, flag, True)
    if not {*map(_plain, (*asked, *used))} <= {*_INPUTS, *_TARGETS}:
        warn(f'{table.source}: has no column "{asked[0]}", so "{used[0]}" is read in its place.')


def quoted_names(names: Sequence[str], most: int = 30) -> str:
    return some((f'"{name[:40]}"' for name in names), most)


def _plain(name: str) -> str:
    return normalize("NFC", name).strip().casefold()
