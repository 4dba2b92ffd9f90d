"""Gives torch's own ops their kernels on the virtual card, as soon as torch_npu is imported."""

import sys
from importlib.machinery import PathFinder


class AfterTorchNpu:
    @staticmethod
    def find_spec(name, path=None, target=None):
        spec = PathFinder.find_spec(name) if name == "torch_npu" else None
        if spec is not None:
            execute = spec.loader.exec_module

            def exec_module(module):
                execute(module)
                import card_ops

                card_ops.install()

            spec.loader.exec_module = exec_module
        return spec


sys.meta_path.insert(0, AfterTorchNpu)
