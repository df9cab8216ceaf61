"""Stop with advice if the Python that runs this is older than pyproject.toml allows.

Any Python must be able to run it, 2.7 too: hence no f-strings, annotations or tomllib.
"""

import os
import platform
import re
import sys

MESSAGE = """\
error: asyncrl needs Python {needed} or newer, and {program} is Python {found}.
Install a newer one, remove .venv if there is one, and name it: make demo PYTHON=python{needed}"""

with open(os.path.join(os.path.dirname(__file__), "..", "pyproject.toml"), "rb") as file:
    pyproject = file.read().decode("utf-8")
needed = re.findall(r'requires-python = ">=([\d.]+)"', pyproject)[0]

if sys.version_info < tuple(map(int, needed.split("."))):
    sys.exit(MESSAGE.format(needed=needed, program=sys.executable, found=platform.python_version()))
