"""Installs the other libraries apart from the product, and makes them importable."""

import subprocess
import sys
from pathlib import Path
from unittest.mock import MagicMock

HERE = Path(__file__).parent
FOLDER = HERE / ".peers"


def install():
    if not FOLDER.exists():
        options = ["--quiet", "--no-deps", "--target", FOLDER, "--requirement", HERE / "peers.txt"]
        subprocess.run([sys.executable, "-m", "pip", "install", *options], check=True)


def activate():
    sys.path.append(str(FOLDER))
    sys.modules["visdom"] = MagicMock()  # adv-lib imports this plotting server but needs none
