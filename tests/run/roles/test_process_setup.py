"""Seeds and threads, for an agent that imports torch late or never."""

import sys

from commands import TOY, run

_PREPARE = """
import sys, asyncrl
from asyncrl.run.roles.seeding import prepare_process
config = asyncrl.load_config(sys.argv[1], {"seed": 7})
assert "torch" not in sys.modules
prepare_process(config, 3)
"""


def test_torch_is_seeded_even_if_the_agent_imports_it_late(tmp_path):
    (tmp_path / "late.py").write_text("def setup(*_):\n    import torch\nasync def play(*_): ...")
    (tmp_path / "late.toml").write_text('agent = "late.py"')
    code = _PREPARE + "import torch; print(torch.initial_seed(), torch.get_num_threads())"
    assert run("-c", code, tmp_path / "late.toml", program=[sys.executable]).out == "7 3\n"


def test_an_agent_that_does_without_torch_never_waits_for_it():
    code = _PREPARE + "print('torch' in sys.modules)"
    assert run("-c", code, TOY, program=[sys.executable]).out == "False\n"
