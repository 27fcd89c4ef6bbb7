"""Holds the manual to the package.

A documented signature is code such as `sw.load(path)` at the start of a heading or a table row.
"""

import inspect
import re
from operator import attrgetter

import pytest
from manual import PAGES, ROOT

import stridewise as sw


def documented_signatures():
    for page in PAGES:
        pattern = r"^(?:#+|\|) `sw\.([\w.{},]+)(\(.*?\))`"
        for name, parameters in re.findall(pattern, page.read_text(), re.MULTILINE):
            for rank in "123" if "{1,2,3}" in name else "-":
                yield name.replace("{1,2,3}", rank), parameters


SIGNATURES = dict(documented_signatures())


def bare_signature(function):
    parameters = inspect.signature(function).parameters.values()
    kept = [item.replace(annotation=item.empty) for item in parameters if item.name != "self"]
    return str(inspect.Signature(kept)).replace("'", '"')


def public_callables():
    homes = {"": sw, "ops.": sw.ops, "plan.": sw.plan, "torch.": sw.torch}
    for prefix, home in homes.items():
        for name in home.__all__:
            member = getattr(home, name)
            if not inspect.isclass(member):
                yield from [prefix + name] * callable(member)
            elif not issubclass(member, Exception):
                for method, function in vars(member).items():
                    if inspect.isfunction(function) and not method.startswith("_"):
                        yield f"{prefix}{name}.{method}"


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_documented_signature_is_the_real_one(name):
    assert SIGNATURES[name] == bare_signature(attrgetter(name)(sw))


def test_everything_public_is_documented():
    assert set(public_callables()) - set(SIGNATURES) == set()


def anchors(page):
    """The names that GitHub gives to the page's headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_source_files_that_a_page_names_exist(page):
    paths = re.findall(r"`(\w+/[\w/]+\.(?:py|sh))`", page.read_text())
    homes = ROOT, ROOT / "src", ROOT / "src/stridewise"
    assert [path for path in paths if not any((home / path).exists() for home in homes)] == []
