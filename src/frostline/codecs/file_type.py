"""Refuse a file whose first bytes show that it is of another type than the one wanted."""

import re
from pathlib import Path

from frostline.errors import FormatError

_KINDS = (
    (rb"version https://git-lfs", "a Git LFS pointer. Fetch the real file with `git lfs pull`"),
    (rb"<(!doctype|html|head|body)\b", "a web page. Download the file itself"),
    (rb"<\?xml\b", "an XML page. Check that this is the right file, or download it again"),
    (rb"pk\x03\x04", "a zip archive or a PyTorch file. Unpack or convert it"),
    (rb"\x1f\x8b\x08", "a gzip archive. Unpack it"),
)
# Text has no long run of zeros. The rest are the starts of PNG, JPEG and .caffemodel files.
_BINARY = re.compile(rb"\0{4}|^\x89PNG|^\xff\xd8\xff|^(\n.{1,128})?\xa2\x06", re.DOTALL)


def reject_placeholder(path: Path | str, start: bytes, what: str) -> None:
    """Refuse what a failed download leaves, such as a web page. `start` begins the file."""
    start = start[:1024].removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    for pattern, really in _KINDS:
        if re.match(pattern, start):
            raise FormatError(f"{path}: this is no {what} but {really}.")


def reject_binary(path: Path, start: bytes, what: str) -> None:
    if _BINARY.search(start):
        raise FormatError(
            f"{path}: this is not text, so not a {what}. Check the order of the files."
        )
