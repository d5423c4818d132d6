"""Each folder depends only on those in earlier rows of architecture.md's table."""

# RUN: %pytest %s

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BACK_ENDS = {"lib/Backend/CPU", "lib/Backend/NVGPU"}
NAME_BACK_ENDS = {"lib/Pipelines", "lib/Driver", "lib/CAPI", "lib/Bindings"}


def read_rows():
    page = (ROOT / "docs/architecture.md").read_text()
    table = page[page.index("| Folder |") :].split("\n\n")[0]
    cells = [line.split("|")[1] for line in table.splitlines()]
    return {name: row for row, cell in enumerate(cells) for name in re.findall("`(.*?)`", cell)}


ROWS = read_rows()
FOLDERS = [folder for folder in ROWS if folder.startswith(("dialect", "lib/"))]


def folder_of(path):
    (folder,) = (folder for folder in FOLDERS if (ROOT / path).is_relative_to(ROOT / folder))
    return folder


def includes(folder):
    """Pairs of a source and the folder of a header that it includes."""
    for source in [*(ROOT / folder).rglob("*.h"), *(ROOT / folder).rglob("*.cpp")]:
        for header in re.findall(r'#include "((?:lib|dialect)/.*?)"', source.read_text()):
            yield source.name, folder_of(header)


def cmake(folder):
    return "".join(path.read_text() for path in (ROOT / folder).rglob("CMakeLists.txt"))


LIBRARIES = {
    name: folder
    for folder in FOLDERS
    for name in re.findall(r"add_(?:attn_library|library|module)\((Attn\w+)", cmake(folder))
}


def links(folder):
    lists = re.findall(r"(?:LINKS|target_link_libraries\()([^)]*)", cmake(folder))
    return {LIBRARIES[name] for name in re.findall(r"Attn\w+", " ".join(lists))} - {folder}


def all_links(folder):
    earlier = (other for other in links(folder) if ROWS[other] < ROWS[folder])
    return {folder}.union(*map(all_links, earlier))


def may_use(folder, other):
    if other in BACK_ENDS and folder not in NAME_BACK_ENDS:
        return other == folder
    return other == folder or ROWS[other] < ROWS[folder]


def test_the_table_has_every_folder():
    lists = [
        *ROOT.glob("lib/*/CMakeLists.txt"),
        *ROOT.glob("lib/Backend/*/CMakeLists.txt"),
    ]
    assert set(FOLDERS) == {
        "dialect",
        *(str(path.parent.relative_to(ROOT)) for path in lists),
    }


@pytest.mark.parametrize("folder", FOLDERS)
def test_it_includes_only_earlier_folders(folder):
    assert [use for use in includes(folder) if not may_use(folder, use[1])] == []


@pytest.mark.parametrize("folder", FOLDERS)
def test_it_links_only_earlier_folders(folder):
    assert [other for other in links(folder) if not may_use(folder, other)] == []


@pytest.mark.parametrize("folder", FOLDERS)
def test_it_links_what_it_includes(folder):
    missing = set(LIBRARIES.values()) - all_links(folder)
    assert [use for use in includes(folder) if use[1] in missing] == []
