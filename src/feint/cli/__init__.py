"""The ``feint`` command: argument parsing and printing, nothing else."""

import atexit
import errno
import gc
import os
import sys
from typing import NoReturn

from feint.cli.commands import app
from feint.errors import FeintError, one_line

_INTERRUPTED = 130
_AGAIN = "The same command continues from where this one stopped."


def main() -> None:
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    # Full collections while torch is imported, and again at exit, would add a second to each run.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    atexit.register(gc.freeze)
    try:
        status = app(prog_name="feint", standalone_mode=False)
    except FeintError as error:
        _fail(str(error), 2)
    except OSError as error:
        where = f": {error.filename}" if error.filename else ""
        advice = f" {_AGAIN}" if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EIO) else ""
        _fail(f"{error.strerror or one_line(error)}{where}.{advice}", 2)
    except MemoryError:
        _fail(f"There is not enough memory. {_AGAIN}", 2)
    except Exception as error:
        if not hasattr(error, "format_message"):  # only the parser's errors have one
            raise
        _fail(error.format_message(), 2)
    if status == _INTERRUPTED:
        _fail(f"Interrupted. {_AGAIN}", status)
    sys.exit(status)


def _fail(message: str, status: int) -> NoReturn:
    print(f"feint: {message}", file=sys.stderr)
    sys.exit(status)
