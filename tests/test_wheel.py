"""The wheel has the whole package, and runs outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from zipfile import ZipFile

ROOT = Path(__file__).parents[1]


def test_the_wheel_is_whole(tmp_path):
    shutil.copytree(
        ROOT / "src", tmp_path / "src", ignore=shutil.ignore_patterns("__pyc*", "*-info")
    )
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=tmp_path, check=True, capture_output=True)
    (wheel,) = (tmp_path / "dist").iterdir()
    files = (path for path in (tmp_path / "src/frostline").rglob("*") if path.is_file())
    wanted = {path.relative_to(tmp_path / "src").as_posix() for path in files}
    templates = {f"frostline/run/report/templates/{name}" for name in ("page.html", "style.css")}
    with ZipFile(wheel) as archive:
        assert {"frostline/py.typed", *templates, *wanted} <= set(archive.namelist())
    script = "from frostline.cli import app; print(app.__file__); app.main(['--help'])"
    environment = os.environ | {"PYTHONPATH": str(wheel)}
    printed = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert printed.startswith(str(wheel)) and "demo" in printed
    run, page = ROOT / "tests/fixtures/formats/run-2-report", tmp_path / "report.html"
    script = "from frostline.cli.app import main; main()"
    command = [sys.executable, "-c", script, "report", run, "--out", page]
    subprocess.run(command, env=environment, check=True, capture_output=True)
    assert "Where the time went" in page.read_text() and "box-sizing" in page.read_text()
