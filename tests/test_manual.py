"""The manual's links lead somewhere, and what it names exists in the code."""

import re
import shlex

from msgspec.inspect import type_info

from fitserve.api.errors import KNOWN_ERRORS
from fitserve.cli.main import COMMANDS
from fitserve.protocol.status import Happening
from tests.cli.support import parse
from tests.generated import ROOT

PAGES = {path: path.read_text() for path in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"))}
FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


def prose(page):
    return FENCED.sub("", PAGES[page])


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    for address in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        name, _, anchor = address.partition("#")
        yield (page.parent / name).resolve() if name else page, anchor


def in_source(pattern):
    return {found for path in ROOT.glob("fitserve/**/*.py") for found in re.findall(pattern, path.read_text())}


def not_named(names, page):
    assert names
    return sorted(name for name in names if f"`{name}`" not in PAGES[ROOT / page])


def test_links_and_anchors_resolve():
    broken = [
        f"{page.name}: {target.name}#{anchor}"
        for page in PAGES
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_the_readme_leads_to_every_page():
    readme = ROOT / "README.md"
    assert PAGES.keys() - {target for target, _ in links(readme)} <= {readme}


def test_the_files_that_contributors_are_sent_to_exist():
    text = prose(ROOT / "CONTRIBUTING.md") + prose(ROOT / "docs/architecture.md")
    names = set(re.findall(r"`(\w+/[\w/.]*)`", text))
    folders = ROOT, ROOT / "fitserve", ROOT / "fitserve/supervisor"
    assert names
    assert [name for name in names if not any((folder / name).exists() for folder in folders)] == []


def test_the_examples_are_commands_that_fitserve_takes():
    blocks = [block for text in PAGES.values() for language, block in FENCED.findall(text) if language in ("sh", "")]
    examples = re.findall(r"(?:^|^\$ |\| )fitserve ([^|>\n]+)", "".join(blocks).replace("\\\n", ""), re.MULTILINE)
    assert examples
    for example in examples:
        assert parse(*shlex.split(example, comments=True)), example


def test_every_command_is_listed():
    assert [name for name in COMMANDS if not re.search(rf"`{name}[` ]", PAGES[ROOT / "docs/commands.md"])] == []


def test_every_error_code_is_listed():
    codes = in_source(r'\bcode="(\w+)"') | {code for *_, code in KNOWN_ERRORS}
    assert not_named(codes, "docs/api.md") == []


def test_every_log_event_is_listed():
    events = in_source(r'(?:"event": |\._warn\(\s*|\._say\(\s*logging\.\w+,\s*)"(\w+)"')
    (kind,) = (field.type.type for field in type_info(Happening).fields if field.name == "kind")
    assert not_named(events | set(kind.values), "docs/operating.md") == []
