"""Keeps standard error to what a user can act on."""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lit_rlhf.cli import tell
from lit_rlhf.errors import UsageError


@contextmanager
def plain_warnings() -> Iterator[None]:
    """Show each warning once, on one line, from a node's first process."""
    shown: set[str] = set()
    is_first = os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID", "0")) == "0"

    def show(message: Warning | str, *_: Any, **__: Any) -> None:
        if is_first and str(message) not in shown:
            shown.add(str(message))
            tell("warning", message)

    with warnings.catch_warnings():
        warnings.showwarning = show
        for category in (FutureWarning, DeprecationWarning):
            warnings.simplefilter("ignore", category)
        yield


@contextmanager
def plain_terminal() -> Iterator[None]:
    """Also quieten the libraries, and take Lightning's complaints as the user's to mend."""
    import transformers
    from lightning.fabric.utilities.exceptions import MisconfigurationException
    from lightning.fabric.utilities.warnings import PossibleUserWarning

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for library in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(library).setLevel(logging.WARNING)
    # Left alone, wandb prints a banner and a summary, and uploads each frame of the progress bar.
    os.environ.setdefault("WANDB_SILENT", "true")
    os.environ.setdefault("WANDB_CONSOLE", "off")
    with plain_warnings():
        warnings.simplefilter("ignore", PossibleUserWarning)
        try:
            yield
        except MisconfigurationException as error:
            raise UsageError(" ".join(str(error).split())) from error
