"""What the kernels' tests cannot see of the matrix unit, on a processor that lacks it."""

import platform
import re
import subprocess

import pytest

from csrc import build
from tests.support.foreign.client import AMX_MODEL
from torch_ascend_ops._runtime import libraries

pytestmark = pytest.mark.skipif(
    platform.machine() != "x86_64" or not build.host_compiler(), reason="needs a compiler for x86"
)

INSTRUCTIONS = {
    "LoadConfig(at)": "ldtilecfg (%rax)",
    "StoreConfig(at)": "sttilecfg (%rax)",
    "Release()": "tilerelease",
    "Zero<3>()": "tilezero %tmm3",
    "Load<7>(at, stride)": "tileloadd (%rax,%rdx,1),%tmm7",
    "Stream<4>(at, stride)": "tileloaddt1 (%rax,%rdx,1),%tmm4",
    "Store<2>(at, stride)": "tilestored %tmm2,(%rax,%rdx,1)",
    "AddBfloat16Product<1, 4, 7>()": "tdpbf16ps %tmm7,%tmm4,%tmm1",
    "AddInt8Product<2, 5, 6>()": "tdpbssd %tmm6,%tmm5,%tmm2",
}

# With an argument it breaks a rule. Without one it checks what a scope leaves behind.
SCOPES = """
#include <assert.h>
#include "cpu/simd/amx_block.h"
using namespace ascend_ops;
int main(int, char** argv) {
  const char fault = argv[1] ? *argv[1] : 0;
  uint8_t released[64] = {}, theirs[64] = {1}, found[64];
  for (int i = 0; i < 3; ++i) theirs[16 + 2 * i] = 8, theirs[48 + i] = 5;
  if (fault != 'p') amx::Request();
  for (const uint8_t* before : {released, theirs}) {
    amx::LoadConfig(before);
    {
      const avx512::AmxScope scope;
      amx::Zero<7>();
    }
    amx::StoreConfig(found);
    assert(memcmp(found, before, 64) == 0);
  }
  if (fault == 'c') amx::Zero<7>();
  if (fault == 's') amx::AddInt8Product<0, 1, 2>();
}
"""


def compiled(folder, source, *flags):
    (folder / "source.cpp").write_text(source)
    command = [*build.host_compiler(), "-std=c++17", f"-I{build.CSRC}", *flags]
    subprocess.run([*command, folder / "source.cpp", "-o", folder / "result"], check=True)
    return folder / "result"


def test_the_bytes_are_the_instructions_that_they_claim_to_be(tmp_path):
    calls = "".join(f"ascend_ops::amx::{call};" for call in INSTRUCTIONS)
    source = f'#include "cpu/simd/amx.h"\nvoid All(void* at, long stride) {{{calls}}}'
    code = compiled(tmp_path, source, "-O2", "-c")
    listing = subprocess.check_output(["objdump", "-d", code], text=True)
    found = [" ".join(line.split()) for line in re.findall(r"\t(\w*(?:tile|tdp).*)", listing)]
    assert found == list(INSTRUCTIONS.values())


def test_a_scope_restores_the_configuration_and_the_model_refuses_faults(tmp_path):
    if libraries.loaded["cpu"].text("ascend_ops_cpu_isa") in ("portable", "avx2"):
        pytest.skip("needs AVX-512")
    flags = *build.instruction_sets("x86_64")["avx512"].flags, "-DASCEND_OPS_ISA=avx512"
    model = "-iquote", AMX_MODEL.source.parent, AMX_MODEL.source
    program = compiled(tmp_path, SCOPES, *flags, *model)
    subprocess.run([program], check=True)
    for fault in ("permission", "configured", "shapes"):
        result = subprocess.run([program, fault], capture_output=True, text=True, check=False)
        assert result.returncode != 0
        assert fault in result.stderr
