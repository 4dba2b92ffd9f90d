"""The host's view of NPU tensors, in either of two formats."""

import warnings

import torch
import torch_npu

ND, FRACTAL_NZ = 2, 29
ROW_MAJOR = 0, 1, ND, 30


class View:
    """A tensor's place on the card. Like a kernel, it does not keep the memory alive."""

    def __init__(self, tensor):
        storage = tensor.untyped_storage()
        self.memory = storage.data_ptr(), torch.device("cpu"), storage.nbytes()
        self.address, self.dtype, self.negated = tensor.data_ptr(), tensor.dtype, tensor.is_neg()
        self.layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        stored = torch._neg_view(tensor) if self.negated else tensor  # Or asking would clone it.
        self.fractal = int(torch_npu.get_npu_format(stored)) == FRACTAL_NZ
        if self.fractal and (tensor.storage_offset() or not tensor.is_contiguous()):
            raise NotImplementedError("the virtual card lacks views of FRACTAL_NZ tensors")

    def read(self):
        """An alias on the CPU; for FRACTAL_NZ a copy, which `write` puts back."""
        if self.fractal:
            *_, rows, cols = self.layout[1]
            return self._tiles().flatten(-2)[..., :rows, :cols].contiguous()
        alias = self._alias(*self.layout)
        return torch._neg_view(alias) if self.negated else alias

    def write(self, values):
        if self.fractal:
            *_, rows, cols = self.layout[1]
            tiles = self._tiles()
            padded = tiles.new_zeros(tiles.flatten(-2).shape)
            padded[..., :rows, :cols] = values
            tiles.copy_(padded.view(tiles.shape))
        else:
            self.read().copy_(values)

    def _alias(self, *layout):
        storage = torch._C._construct_storage_from_data_pointer(*self.memory)
        return torch.empty(0, dtype=self.dtype, device="cpu").set_(storage, *layout)

    def _tiles(self):
        """[..., row, strip, column]: FRACTAL_NZ is strips of columns, each with all its rows."""
        *batch, rows, cols = self.layout[1]
        width = 32 if self.dtype.itemsize == 1 else 16
        return self._alias(0, (*batch, -(-cols // width), -(-rows // 16) * 16, width)).transpose(
            -2, -3
        )


def allocate_in_format(like, acl_format):
    if acl_format not in (*ROW_MAJOR, FRACTAL_NZ):
        raise NotImplementedError(f"the virtual card lacks format {acl_format}")
    if (
        acl_format == FRACTAL_NZ
        and torch_npu._C._npu_getOption("ALLOW_INTERNAL_FORMAT") == b"disable"
    ):
        warnings.warn("internal formats are not allowed, so the result is ND", stacklevel=1)
        acl_format = ND
    return torch_npu.empty_with_format(
        like.shape, dtype=like.dtype, device=like.device, acl_format=acl_format
    )
