"""`lit-rlhf fit --config FILE.yaml [--OPTION VALUE...]`

It first checks the launcher, the callbacks, the parallelism, all the prompts and the memory. Unlike `check`, it calls
no reward and gives no advice. It refuses for memory only if the trained weights and Adam's moments alone exceed the
device, which on a CPU is memory and swap together, and otherwise warns.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from lit_rlhf.checks.preflight import preflight_check
from lit_rlhf.cli.configured import ConfiguredRun
from lit_rlhf.cli.terminal import plain_terminal


def run(arguments: list[str]) -> None:
    with _imports_frozen(), plain_terminal():
        cli = ConfiguredRun("fit", arguments)
        cli.trainer.run_folder.find_checkpoint(cli.config.ckpt_path)  # before the prompts are read
        preflight_check(cli.model, cli.datamodule, cli.trainer)
        cli.trainer.fit(cli.model, datamodule=cli.datamodule, ckpt_path=cli.config.ckpt_path)


@contextmanager
def _imports_frozen() -> Iterator[None]:
    """The collector would walk all of torch again and again, and so unshare the pages that reward workers have."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
