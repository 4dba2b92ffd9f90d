"""`python -m torch_ascend_ops run` needs no torch, whose import takes longer than most programs.

Python imports the package before its __main__, so the package imports this module first.
"""

import sys

# While Python looks for the module, argv[0] is "-m". The word before the arguments names it.
if sys.argv[:2] == ["-m", "run"] and sys.orig_argv[-len(sys.argv)].endswith(__package__):
    from ._jit import program

    program.run(sys.argv[2:])
