"""The manual's Python samples run, each page from top to bottom, and its links lead somewhere."""

import re
from pathlib import Path

import pytest
import torch

import torch_ascend_ops

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])}
CHINESE = "README.zh-CN.md"


def samples(page):
    return re.findall(
        r"^```python\n(.*?)^```", PAGES[page].read_text(encoding="utf-8"), re.M | re.S
    )


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.download] * ("from_pretrained" in "".join(code)))
        for page in PAGES
        if (code := samples(page)) and page != CHINESE
    ],
)
def test_samples_run(page, tmp_path, monkeypatch, request):
    def activate(*args, real=torch_ascend_ops.activate, **kwargs):
        handle = real(*args, **kwargs)
        request.addfinalizer(handle.remove)
        return handle

    monkeypatch.setattr(torch_ascend_ops, "activate", activate)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    names = {"__name__": "sample"}
    for number, sample in enumerate(samples(page), 1):
        exec(compile(sample, f"{page}, sample {number}", "exec"), names)


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", PAGES[page].read_text(encoding="utf-8"), flags=re.S)
    for target, _, anchor in (
        t.partition("#") for t in re.findall(r"\]\((?!http)([^)]+)\)", prose)
    ):
        path = PAGES[page].parent / target if target else PAGES[page]
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.M)
            assert anchor in [
                re.sub(r"[^\w\- ]", "", h).lower().replace(" ", "-") for h in headings
            ]


def test_the_chinese_readme_has_the_same_code_and_figures():
    english, chinese = (PAGES[page].read_text(encoding="utf-8") for page in ("README.md", CHINESE))
    for part in (r"^```.*?^```", r"\| [\d., ]+ \|$", r"\]\((?!README)[^)]+\)"):
        found = re.findall(part, english, re.M | re.S)
        assert found
        assert re.findall(part, chinese, re.M | re.S) == found


def test_one_page_lists_every_public_name():
    package = torch_ascend_ops
    names = {n for m in (package, package.flash_attn, package.jit, package.sim) for n in m.__all__}
    registered = " ".join(torch._C._dispatch_get_all_op_names())
    names.update(re.findall(r"\bascend::([a-z]\w*)", registered))
    assert names <= set(re.findall(r"`(\w+)`", PAGES["api.md"].read_text(encoding="utf-8")))
