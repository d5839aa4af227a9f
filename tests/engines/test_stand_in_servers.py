"""What a real server cannot show on a CPU, or only slowly: NCCL, flaky routes and long responses."""

import json
import math
import threading
from contextlib import ExitStack, nullcontext
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from transformers import AutoModelForCausalLM

from lit_rlhf import UsageError
from lit_rlhf.engines import Request, Sampling, VLLMServerEngine, weight_transfer
from lit_rlhf.engines.server_client import ServerClient
from lit_rlhf.engines.weight_transfer import FolderTransfer, NCCLTransfer
from lit_rlhf.host import ModelSource
from lit_rlhf.images import ImageFile, MultimodalIds
from lit_rlhf.models.weights import ModelWeights, cast
from tests.images.vlms import draw

pytestmark = pytest.mark.slow

CHOICE = {"token_ids": [5], "logprobs": {"token_logprobs": [-1.0]}, "finish_reason": "length"}


@pytest.fixture
def stand_ins():
    """Starts servers on loopback. One notes each request, calls `before`, and fails with its `failures` first."""

    def start():
        state = SimpleNamespace(calls=[], failures=[], before=lambda path: None)
        state.reply = {"success": True, "world_size": 2, "is_paused": False, "choices": [CHOICE]}

        class Handler(BaseHTTPRequestHandler):
            def answer(self):
                body = json.loads(self.rfile.read(int(self.headers.get("Content-Length") or 0)) or "null")
                state.calls.append((self.path.partition("?")[0], body))
                if self.path == "/update_weight_version":
                    state.reply["weight_version"] = body["new_version"]
                state.before(self.path)
                self.send_response(state.failures.pop(0) if state.failures else 200)
                self.send_header("Content-Type", "application/json")
                self.end_headers()
                self.wfile.write(json.dumps(state.reply).encode())

            do_GET = do_POST = answer

            def log_message(self, *_):
                pass

        server = running.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        server.handle_error = lambda *_: None  # a client that has given up
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        running.callback(server.shutdown)
        state.client = ServerClient(f"http://127.0.0.1:{server.server_port}/v1/", "NOT_SET", timeout=30, retries=1)
        return state

    with ExitStack() as running:
        yield start


@pytest.fixture
def stand_in(stand_ins):
    return stand_ins()


def test_a_pause_clears_the_cache_so_that_an_update_can_borrow_its_memory(stand_in, tiny):
    paths = []
    stand_in.before = paths.append
    FolderTransfer([stand_in.client], torch.float32, None).send(
        ModelWeights(AutoModelForCausalLM.from_pretrained(tiny()))
    )
    assert paths == ["/pause?mode=wait&clear_cache=true", "/collective_rpc", "/reset_prefix_cache", "/resume"]


def routes(server):
    return [path[1:] for path, _ in server.calls]


@pytest.mark.parametrize(
    ("failures", "tries", "message"),
    [([503], 2, None), ([503, 500], 2, "tried 2 times: status 500"), ([404], 1, "VLLM_SERVER_DEV_MODE=1")],
)
def test_retries_are_bounded_and_only_for_the_servers_faults(stand_in, failures, tries, message):
    stand_in.failures += failures
    if message is None:
        assert stand_in.client.post("/resume")["success"]
    else:
        with pytest.raises(UsageError, match=message):
            stand_in.client.post("/resume")
    assert len(stand_in.calls) == tries


def test_a_key_cannot_be_part_of_an_address():
    with pytest.raises(UsageError, match="with its key in the environment") as error:
        ServerClient("http://:secret@127.0.0.1:1", "NOT_SET", timeout=1, retries=0)
    assert "secret" not in str(error.value)


@pytest.fixture
def impatient(stand_in, tiny):
    """An engine with a short time-out, whose responses take until `release` is set."""
    engine, release = VLLMServerEngine(stand_in.client.url, retries=0), threading.Event()
    engine.start(ModelSource(tiny()), torch.device("cpu"), 64)
    engine.load_weights(ModelWeights(AutoModelForCausalLM.from_pretrained(tiny())))
    engine.servers[0].timeout = 1.0
    stand_in.before = lambda path: path == "/v1/completions" and release.wait()
    yield engine, release
    release.set()
    engine.close()


@pytest.mark.parametrize(
    ("changes", "has_image", "message"),
    [
        ({"logprobs": None}, False, "gave an answer without token ids and log-probs"),
        ({"finish_reason": "error"}, False, "after 1 tokens, with the reason 'error'"),
        ({"logprobs": {"content": [{"logprob": -1.0}]}}, True, "made other tokens of row 1 than the trainer"),
    ],
    ids=["no log-probs", "failed", "other image tokens"],
)
def test_a_reply_that_cannot_be_used_is_named_by_its_cause(stand_in, impatient, tmp_path, changes, has_image, message):
    engine, release = impatient
    release.set()
    stand_in.reply |= {"choices": [CHOICE | changes], "prompt_token_ids": [3, 3, 3]}
    prompt = MultimodalIds((3, 3), [ImageFile(draw(tmp_path / "a.png"), "row 1")], (3,)) if has_image else (3,)

    with pytest.raises(UsageError, match=message):
        engine.generate([Request(prompt, 0)], Sampling(1))


def test_a_response_may_outlast_the_time_out_while_the_server_lives(stand_in, impatient):
    (engine, release), hold = impatient, stand_in.before
    stand_in.before = lambda path: release.set() if routes(stand_in).count("is_paused") == 2 else hold(path)

    assert engine.generate([Request((3,), 0)], Sampling(1))[0].ids == (5,)
    assert routes(stand_in).count("v1/completions") == 1


@pytest.mark.parametrize(
    ("fault", "message"),
    [("stalls", "no answer in 1 s"), ({"is_paused": True}, "was paused"), ({"weight_version": ""}, "it restarted")],
    ids=["stalls", "paused", "restarted"],
)
def test_a_server_that_will_never_finish_a_response_is_noticed(stand_in, impatient, fault, message):
    (engine, release), earlier = impatient, set(threading.enumerate())
    if fault == "stalls":
        stand_in.before = lambda _: release.wait()
    else:
        stand_in.reply |= fault

    with pytest.raises(UsageError, match=message):
        engine.generate([Request((3,), 0)], Sampling(1))
    assert all(thread.daemon for thread in set(threading.enumerate()) - earlier)  # or the process could not end


class Stream:
    """A CUDA stream that notes which others it has waited for since they last worked."""

    current = None

    def __init__(self):
        self.follows, self.earlier = set(), []

    def wait_stream(self, other):
        self.follows.add(other)

    def synchronize(self, *_):
        pass

    wait_event = synchronize

    def __enter__(self):
        self.earlier.append(Stream.current)
        Stream.current = self

    def __exit__(self, *_):
        Stream.current = self.earlier.pop()


@pytest.fixture
def nccl(vllm_policy, monkeypatch):
    """vLLM's own sender, with CUDA's streams replaced and its broadcasts kept in `sent`."""
    from vllm.distributed.weight_transfer import nccl_engine, packed_tensor

    state = SimpleNamespace(sent=[], aborted=threading.Event(), home=Stream(), packing=[Stream() for _ in "abc"])

    def broadcast(bucket, src):
        assert state.home in Stream.current.follows
        state.sent.append(bucket.clone())

    state.group = SimpleNamespace(broadcast=broadcast, destroy=state.aborted.set, rank=0, device=torch.device("cpu"))
    monkeypatch.setattr(nccl_engine, "open_trainer_endpoint", lambda *_: state.group)
    monkeypatch.setattr(packed_tensor, "_get_streams", lambda _, count: state.packing[:count])
    monkeypatch.setattr(Stream, "current", state.home)
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
    monkeypatch.setattr(torch.accelerator, "device_index", nullcontext)
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda *_: Stream.current)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda *_: Stream.current)
    monkeypatch.setattr(torch.cuda, "stream", lambda stream: stream)
    monkeypatch.setattr(torch, "Event", Mock)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda *_: None)
    monkeypatch.setattr(weight_transfer, "BUCKET_BYTES", 2**14)
    return state


def test_nccl_transfer_gathers_once_and_sends_buckets_to_all_servers(stand_ins, vllm_policy, nccl):
    from vllm.distributed.weight_transfer import nccl_engine, packed_tensor

    weights, servers, gathers = ModelWeights(AutoModelForCausalLM.from_pretrained(vllm_policy)), [], []

    def saved():
        gathers.append(set())
        for entry in weights.saved():
            gathers[-1].add(Stream.current)
            for stream in nccl.packing:
                stream.follows.clear()
            yield entry

    together = threading.Barrier(2, timeout=30)  # a server answers these only once all have joined
    for size in (2, 1):
        servers.append(stand_ins())
        servers[-1].reply["world_size"] = size
        servers[-1].before = lambda path: path.startswith(("/init", "/update_weights")) and together.wait()
    transfer = NCCLTransfer([server.client for server in servers], torch.bfloat16, address=None)

    for _ in range(2):
        transfer.send(SimpleNamespace(saved=saved))
    transfer.close()

    assert gathers == [{nccl.home}] * 3  # and the first only for the shapes
    update = "pause start_weight_update update_weights finish_weight_update reset_prefix_cache resume "
    expected = f"get_world_size init_weight_transfer_engine {update * 2} shutdown_weight_transfer_engine"
    for server, offset in zip(servers, (1, 3), strict=True):
        assert routes(server) == expected.split()
        meeting = nccl_engine.NCCLWeightTransferInitInfo(**server.calls[1][1]["init_info"])
        assert (meeting.master_address, meeting.world_size, meeting.rank_offset) == ("127.0.0.1", 4, offset)
    announced = nccl_engine.NCCLWeightTransferUpdateInfo(**servers[1].calls[4][1]["update_info"])
    assert meeting.packed and announced.names == [name for name, _ in weights.saved()]
    assert 1 < len(nccl.sent) / 2 < len(announced.names) / 2
    sizes = zip(announced.shapes, (getattr(torch, name) for name in announced.dtype_names), strict=True)
    layout = dict(zip(announced.names, sizes, strict=True))
    assert sum(map(len, nccl.sent)) == 2 * sum(math.prod(shape) * dtype.itemsize for shape, dtype in layout.values())

    received, buckets = {}, iter(nccl.sent)
    wire = SimpleNamespace(broadcast=lambda bucket, src: bucket.copy_(next(buckets)))
    packed_tensor.packed_nccl_broadcast_consumer(
        iter(layout.items()), wire, 0, received.update, meeting.packed_buffer_size_bytes, device="cpu"
    )
    torch.testing.assert_close(received, dict(cast(weights, torch.bfloat16)), atol=0, rtol=0)


def test_one_servers_failure_ends_a_broadcast_that_the_others_wait_in(stand_ins, vllm_policy, nccl):
    waiting, failing, release = stand_ins(), stand_ins(), threading.Event()
    waiting.before = lambda path: path == "/update_weights" and release.wait()
    failing.before = lambda path: path == "/update_weights" and failing.failures.append(500)
    nccl.group.broadcast = lambda *_, **__: nccl.aborted.wait(30)
    transfer = NCCLTransfer([waiting.client, failing.client], torch.bfloat16, address=None)

    with pytest.raises(UsageError, match=f"{failing.client.url} failed at /update_weights"):
        transfer.send(ModelWeights(AutoModelForCausalLM.from_pretrained(vllm_policy)))
    release.set()
    assert nccl.aborted.is_set() and "resume" not in routes(waiting) + routes(failing)
