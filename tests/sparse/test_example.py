"""examples/sparse_gpt2.py, whose figures docs/sparse.md quotes."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.download
def test_the_docs_give_the_examples_sizes_and_perplexities():
    pytest.importorskip("transformers")
    command = [sys.executable, ROOT / "examples/sparse_gpt2.py"]
    output = subprocess.check_output(command, text=True, timeout=300)
    docs = (ROOT / "docs/sparse.md").read_text()
    for name in "dense float32", "pruned float32", "2:4 sparse int8":
        size, _, _, perplexity = map(float, re.search(f"^{name}(.*)", output, re.M)[1].split())
        quoted = re.search(rf"^\| {name} \| (\S+) \| (\S+) \|", docs, re.M).groups()
        assert [size, perplexity] == pytest.approx(list(map(float, quoted)), rel=0.02)
