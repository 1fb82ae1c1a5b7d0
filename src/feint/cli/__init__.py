"""The ``feint`` command: argument parsing and printing, nothing else."""

import os
import sys
from typing import NoReturn

from feint.cli.commands import app
from feint.errors import FeintError, one_line

_AGAIN = "The same command continues from where this one stopped."


def main() -> None:
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    try:
        sys.exit(app(prog_name="feint", standalone_mode=False))
    except FeintError as error:
        _fail(str(error), 2)
    except OSError as error:
        where = f": {error.filename}" if error.filename else ""
        _fail(f"{error.strerror or one_line(error)}{where}.", 2)
    except MemoryError:
        _fail(f"There is not enough memory. {_AGAIN}", 2)
    except Exception as error:
        if not hasattr(error, "format_message"):  # only the parser's errors have one
            raise
        _fail(error.format_message(), 2)


def _fail(message: str, status: int) -> NoReturn:
    print(f"feint: {message}", file=sys.stderr)
    sys.exit(status)
