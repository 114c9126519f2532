"""The package as a whole."""

import subprocess
import sys

import torchstick as ts

IMPORT = """
import sys, warnings, numpy.typing, torch, tqdm

def settings():
    return [
        torch.get_default_dtype(), torch.get_num_threads(), torch.is_grad_enabled(), torch.get_rng_state().tolist(),
        torch.distributions.Distribution._validate_args, list(warnings.filters), numpy.geterr(),
    ]

before, loaded = settings(), set(sys.modules)
import torchstick
assert settings() == before
print(*{name.split(".")[0] for name in set(sys.modules) - loaded} - sys.stdlib_module_names)
"""


def test_importing_loads_nothing_else_and_changes_no_setting():
    assert subprocess.check_output([sys.executable, "-c", IMPORT], text=True).split() == ["torchstick"]


def test_every_public_name_is_documented():
    for module in (ts, ts.functional, ts.distributions):
        assert [name for name in module.__all__ if not getattr(module, name).__doc__] == []
