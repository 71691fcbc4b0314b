"""What a failed download leaves under the name of the file that was wanted."""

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


def require_genuine(path: Path | str, start: bytes, what: str) -> None:
    """`start` is the beginning of the file."""
    start = start[:1024].removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    for pattern, really in _KINDS:
        if re.match(pattern, start):
            raise FormatError(f"{path}: this is no {what} but {really}.")
