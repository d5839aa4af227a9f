import os

import torch
from torch import nn

from lit_rlhf.parallel.dims import ParallelDims
from lit_rlhf.parallel.sharding import place
from tests.cluster.device import fake_cluster, fake_tensors, in_own_process


def threads_after_placing():
    os.environ["LOCAL_WORLD_SIZE"], os.sched_getaffinity = "8", lambda _: range(96)  # torchrun on a node of 96 cores
    threads = []
    for offloads, before in ((False, 1), (True, 1), (True, 4)):
        torch.set_num_threads(before)
        with fake_cluster(ParallelDims(is_sharded=True, cpu_offload=offloads), 8) as dims, fake_tensors():
            place(nn.Linear(8, 8, device=dims.device), dims)
        threads.append(torch.get_num_threads())
    return threads


def test_adam_on_the_host_gets_a_ranks_share_of_the_cores(tmp_path):
    assert in_own_process(threads_after_placing, tmp_path) == [1, 11, 4]
