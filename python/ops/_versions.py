"""Whether torch, torch_npu and CANN fit together. It needs none of them to work.

The package imports this first: with a torch_npu that does not fit, `import torch` itself fails.
"""

from __future__ import annotations

import importlib
import re
import runpy
from importlib import metadata
from pathlib import Path

from ._runtime import toolkit

# The CANN that the vendor pairs each torch_npu with.
_MADE_FOR = {
    "8.3": ("2.7.1", "2.8.0"),
    "8.5": ("2.7.1.post2", "2.8.0.post2", "2.9.0"),
    "9.0": ("2.7.1.post4", "2.8.0.post4", "2.9.0.post2"),
    "9.1": ("2.7.1.post8", "2.9.0.post6", "2.10.0.post4", "2.11.0", "2.12.0", "2.14.0"),
}


def installed(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def cann() -> str | None:
    return toolkit.version_of(home) if (home := toolkit.home()) else None


def mismatches() -> list[str]:
    """A sentence for each thing that will keep the npu backend from working."""
    found = _torch_mismatches() if installed("torch_npu") and installed("torch") else []
    version, torch_npu = cann(), installed("torch_npu")
    made_for = next((key for key, releases in _MADE_FOR.items() if torch_npu in releases), None)
    if version and toolkit.release(version) < toolkit.OLDEST:
        found.append(f"CANN is {version}, but the kernels need 8.5 or newer")
    elif made_for and toolkit.release(made_for) < toolkit.OLDEST:
        found.append(f"torch_npu {torch_npu} is for CANN {made_for}; install {torch_npu}.post2")
    elif made_for and version and toolkit.release(version) < toolkit.release(made_for):
        found.append(f"torch_npu {torch_npu} is for CANN {made_for}, but CANN is {version}")
    return found


def _torch_mismatches() -> list[str]:
    torch, torch_npu = metadata.distribution("torch"), metadata.distribution("torch_npu")
    pin = re.search(r"^torch ?\(?== ?(\d+(\.\d+)*)", "\n".join(torch_npu.requires or ()), re.M)
    wanted = pin[1] if pin else torch.version.partition("+")[0]
    remedy = f"pip install torch=={wanted}+cpu --index-url https://download.pytorch.org/whl/cpu"
    found = []
    if not re.match(rf"{re.escape(wanted)}(?!\d)", torch.version):
        found.append(f"torch_npu {torch_npu.version} needs torch {wanted}, not {torch.version}")
    built = Path(str(torch.locate_file("torch/version.py")))
    if built.exists() and runpy.run_path(str(built)).get("cuda"):
        found.append("torch is a CUDA build, which torch_npu refuses")
    return [f"{sentence}: {remedy}" for sentence in found]


try:
    importlib.import_module("torch")
except RuntimeError as error:
    if reasons := mismatches():
        raise RuntimeError("\n".join(["torch cannot load torch_npu.", *reasons])) from error
    raise
