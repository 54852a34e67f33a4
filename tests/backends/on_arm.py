"""What test_arm.py runs under emulation. With no arguments it lists the targets; else it prints errors of cases."""

import json
import sys

from puna.backends.cpu import CpuBackend
from puna.backends.cpu.target import supported

targets = {target.name: target for target in supported()}
if len(sys.argv) == 1:
    print(json.dumps({name: vars(target.processor) for name, target in targets.items()}, default=sorted))
else:
    from support import relative_error
    from support.kernels import results

    from puna.backends.reference import ReferenceBackend

    target, *names = sys.argv[1:]
    errors = {}
    for name in names:
        actual = results(name, CpuBackend(targets[target], threads=3))
        expected = results(name, ReferenceBackend())
        errors[name] = list(map(relative_error, actual, expected))
    print(json.dumps(errors))
