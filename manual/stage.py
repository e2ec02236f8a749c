"""Gather the manual's pages in one folder, from which the site is built.

python -m manual.stage FOLDER

The pages link to programs in the repository. Each such program becomes a page of the site too.
"""

import re
import shutil
import sys
from functools import partial
from pathlib import Path

ROOT = Path(__file__).parents[1]
AT_THE_TOP = ("README.md", "CHANGELOG.md", "CONTRIBUTING.md", "manual/site.css")
RELATIVE_LINK = re.compile(r"(?<=\]\()[^():#\s]+(?=\))")
LANGUAGES = {".py": "python", ".mjs": "javascript", ".toml": "toml"}


def main(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(ROOT / "docs", folder / "docs")
    for name in AT_THE_TOP:
        shutil.copy(ROOT / name, folder)
    for page in list(folder.rglob("*.md")):
        source = ROOT / page.relative_to(folder)
        text = RELATIVE_LINK.sub(partial(staged_link, source, folder), source.read_text("utf-8"))
        page.write_text(text, "utf-8")


def staged_link(page: Path, folder: Path, link: re.Match) -> str:
    """Where a link leads in the site. A link to a file that does not exist raises."""
    target = (page.parent / link[0]).resolve(strict=True).relative_to(ROOT.resolve())
    if (folder / target).exists():
        return link[0]
    code = (ROOT / target).read_text("utf-8")
    listing = folder / f"{target}.md"
    listing.parent.mkdir(parents=True, exist_ok=True)
    language = LANGUAGES.get(target.suffix, "text")
    listing.write_text(f"# `{target}`\n\n````{language}\n{code}````\n", "utf-8")
    return f"{link[0]}.md"


if __name__ == "__main__":
    main(Path(sys.argv[1]))
