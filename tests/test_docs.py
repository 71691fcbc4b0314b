"""Run the Python examples of the README and the docs, and follow their links."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def prose_of(page):
    """Return the page without its code blocks, in which `#` starts a comment."""
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def links_of(page):
    """Return the file and the anchor, which may be empty, of each link and image."""
    found = re.findall(r"\]\(([^)#]*)#?([^)]*)\)", prose_of(page))
    return [((page.parent / (path or page.name)).resolve(), anchor) for path, anchor in found]


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


EXAMPLES = [
    pytest.param(code, id=f"{name_of(page)}-{number}")
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    if page.name != "extending.md"  # Its files work together, in tests/recipes/test_extending.py.
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_examples_run(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(code, names)
    assert names["fl"].__name__ == "frostline"


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    for target, anchor in links_of(page):
        assert target.exists()
        assert not anchor or anchor in anchors_of(target), f"{name_of(target)}#{anchor}"


def test_the_readme_links_to_every_page():
    linked = {target for target, _ in links_of(PAGES[0])}
    assert [name_of(page) for page in PAGES[1:] if page.resolve() not in linked] == []
