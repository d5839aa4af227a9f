"""What forked ranks find imported already."""

import gc

import peft  # noqa: F401
import torch._dynamo
import torch.distributed.checkpoint
import torch.distributed.fsdp
import torch.distributed.tensor.parallel  # noqa: F401
import transformers
from transformers import AutoModelForCausalLM, GPT2LMHeadModel, LlamaForCausalLM  # noqa: F401

import lit_rlhf.cli.fit  # noqa: F401

transformers.logging.disable_progress_bar()
gc.freeze()  # or each rank walks these modules at every full collection, and so copies their pages
