"""The manual's Python samples run, each page from top to bottom, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

import torch_ascend_ops

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])}


def samples(page):
    return re.findall(r"^```python\n(.*?)^```", PAGES[page].read_text(), re.M | re.S)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.download] * ("from_pretrained" in "".join(code)))
        for page in PAGES
        if (code := samples(page))
    ],
)
def test_samples_run(page, tmp_path, monkeypatch, request):
    def activate(*args, real=torch_ascend_ops.activate, **kwargs):
        handle = real(*args, **kwargs)
        request.addfinalizer(handle.remove)
        return handle

    monkeypatch.setattr(torch_ascend_ops, "activate", activate)
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "sample"}
    for number, sample in enumerate(samples(page), 1):
        exec(compile(sample, f"{page}, sample {number}", "exec"), names)


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", PAGES[page].read_text(), flags=re.S)
    for target, _, anchor in (
        t.partition("#") for t in re.findall(r"\]\((?!http)([^)]+)\)", prose)
    ):
        path = PAGES[page].parent / target if target else PAGES[page]
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [
                re.sub(r"[^\w\- ]", "", h).lower().replace(" ", "-") for h in headings
            ]
