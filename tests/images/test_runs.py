"""Whole runs with images: sampling, limits, rewards, results, and the commands around them."""

import inspect
import io
import json
from collections import Counter
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
import yaml
from transformers import AutoModelForImageTextToText, AutoProcessor, Idefics3Model

from lit_rlhf import DemonstrationDataModule, RLHFModule, RolloutDataModule, SFTModule, ShardedStrategy, UsageError
from lit_rlhf.callbacks import recommended
from lit_rlhf.cli import main
from lit_rlhf.engines import Request, Sampling, TorchEngine, VLLMEngine, VLLMServerEngine
from lit_rlhf.engines.vllm_images import require_full_tiles
from lit_rlhf.models import actor
from lit_rlhf.models.vision import Vision
from lit_rlhf.parallel.strategies import dims_of
from lit_rlhf.rewards import FunctionReward
from lit_rlhf.trainer import RLHFTrainer
from tests.images.vlms import Plain, draw
from tests.tasks.tasks import TaskRun
from tests.tiny import Gradients, read_jsonl, read_metrics, variety, write_jsonl

GRPO = {"algorithm": "grpo", "actor_lr": 1e-2}


@pytest.fixture
def train(fit, vlm, rows):
    def train(kind="idefics3", model=GRPO, data=(), **trainer):
        usual = {"train_files": rows, "samples_per_prompt": 3, "rewards": [variety]}
        return fit(policy=vlm(kind), model=model, data=usual | dict(data), **trainer)

    return train


def prepared(policy, rows, **options):
    data = RolloutDataModule(rows, None, [variety], 1, max_new_tokens=4, **options)
    data.prepare(RLHFModule(policy))
    return data, data.encoder.encode_images(data.train_batches.prompts)


@pytest.mark.skipif(
    "mm_encoder_outputs" not in inspect.signature(Idefics3Model.forward).parameters,
    reason="this transformers takes no precomputed image features",
)
def test_a_frozen_tower_encodes_each_image_once_for_all_networks_and_epochs(train, monkeypatch):
    encoded, original = Counter(), Vision._through_tower
    monkeypatch.setattr(
        Vision,
        "_through_tower",
        lambda self, image, *more: encoded.update([image.path]) or original(self, image, *more),
    )
    train(model={"algorithm": "ppo"})
    assert sorted(encoded.values()) == [1] * (4 + 2)  # with the probe's two


def test_a_placeholder_is_never_drawn_however_likely(train):
    run = train("gemma3", max_steps=1)
    source, sampling = run.module.policy_source, run.data.sampling
    banned = run.data.tokenizer.convert_tokens_to_ids(["<image_soft_token>", "<start_of_image>"])
    assert sorted(banned) == list(sampling.truncation.banned) == list(run.data.val_sampling.truncation.banned)

    (engine := TorchEngine()).start(source, torch.device("cpu"), 64)
    engine.load_weights(run.module.policy_weights())
    engine.model.lm_head.register_forward_hook(lambda *seen: seen[2].index_fill(-1, torch.tensor(banned), 20.0))
    for temperature in (0.0, 1.0):
        (done,) = engine.generate(
            [Request((5, 6), 0)], Sampling(8, temperature=temperature, truncation=sampling.truncation)
        )
        assert len(done.ids) == 8 and not set(done.ids) & set(banned)


@pytest.mark.parametrize("kind", ["idefics3", "gemma3", "qwen3_vl"])
def test_images_count_towards_the_limit_and_are_never_cut(vlm, rows, kind):
    row = {"prompt": "First words. <image> Many more words than fit. <image> Last words.", "images": rows[2]["images"]}
    data, (whole, short) = prepared(vlm(kind), [row, rows[1]])
    assert list(whole.ids) == Plain(vlm(kind)).inputs(whole.content, row["images"])["input_ids"][0].tolist()
    assert data.longest_prompt >= len(whole.ids)

    with pytest.warns(UserWarning, match=rf"1 of 2 prompts are over .*row 1 has {len(whole.ids)}\) and are left out"):
        assert prepared(vlm(kind), [row, rows[1]], max_prompt_tokens=len(whole.ids) - 1)[1][0].ids == short.ids
    assert len(prepared(vlm(kind), [row], max_prompt_tokens=len(whole.ids))[1]) == 1

    special = data.tokenizer.added_tokens_decoder
    for side, kept in {"cut_left": "Last words.", "cut_right": "First words.", "cut_middle": "First"}.items():
        with pytest.warns(UserWarning, match="are cut"):
            _, (cut,) = prepared(vlm(kind), [row], max_prompt_tokens=len(whole.ids) - 30, overlong_prompts=side)
        assert len(whole.ids) - 33 <= len(cut.ids) <= len(whole.ids) - 30 and kept in data.tokenizer.decode(cut.ids)
        assert [each for each in cut.ids if each in special] == [each for each in whole.ids if each in special]
    with pytest.raises(UsageError, match="as its images and the template alone take"):
        prepared(vlm(kind), [row], max_prompt_tokens=25, overlong_prompts="cut_left")


def test_the_bound_on_an_images_tokens_holds_for_any_size(vlm, tmp_path):
    sizes = [(9 + 7 * at, 90 - 3 * at) for at in range(24)]
    rows = [{"prompt": "a", "image": draw(tmp_path / f"{at}.png", size)} for at, size in enumerate(sizes)]
    data, prompts = prepared(vlm("qwen2_5_vl"), rows)
    for prompt in prompts:
        assert len(prompt.ids) <= len(prompt.ids.unexpanded) + data.encoder.most_image_tokens(prompt.images)


def test_a_demonstration_is_cut_after_its_images_or_left_out(vlm, rows):
    examples = [rows[at] | {"completion": "a long answer"} for at in (0, 2)]
    data = DemonstrationDataModule(examples, max_tokens=65, overlong_rows="cut")
    with pytest.warns(
        UserWarning, match="1 of 2 training rows (have nothing to train on within|are over the limit of) 65"
    ):
        data.prepare(SFTModule(vlm()))
    ((sequence,),) = map(data.encoder, data.train_batches.prompts)
    assert len(sequence.ids) == 65 and data.tokenizer.decode(sequence.ids[sequence.is_trained]).startswith("a long")


def test_rewards_get_the_images_and_the_run_folder_refers_to_them(train, rows):
    def width(images):
        return sum(image.width for image in images)

    def as_in_trl(completions, **columns):
        return [image.height if image else 0 for image in columns["image"]]

    run = train(data={"rewards": [width, as_in_trl]}, max_steps=1)
    written = read_jsonl(next((run.folder / "rollouts").iterdir()))
    assert {(tuple(row.get("images", ())), row["width"], row["as_in_trl"]) for row in written} == {
        (tuple(row["images"]), *sizes) for row, sizes in zip(rows, [(40, 24), (0, 0), (56, 48), (40, 24)], strict=True)
    }
    assert (run.folder / "report.html").read_text().count('<img src="data:image/jpeg') >= 4
    assert not list(run.folder.rglob("*.png"))


@pytest.mark.parametrize(("kind", "trains_tower"), [("idefics3", False), ("qwen3_5", False), ("qwen2_5_vl", True)])
@pytest.mark.parametrize("lora_rank", [None, 2])
def test_the_result_and_an_export_see_what_the_run_saw(train, vlm, rows, tmp_path, kind, trains_tower, lora_rank):
    args = {"do_image_splitting": False} if kind == "idefics3" else {"min_pixels": 64, "max_pixels": 256}
    model = {"algorithm": "ppo", "actor_lr": 1e-2, "lora_rank": lora_rank, "train_vision_tower": trains_tower}
    run = train(kind, model, {"processor_args": args}, callbacks=[seen := Gradients()])
    assert max(map(abs, run.column("kl/engine"))) < 1e-6
    assert main(["export", str(run.folder), str(tmp_path / "exported")]) == 0

    start, rollout = Plain(vlm(kind)).model.state_dict(), seen.rollouts[-1]
    (actual,) = run.module.runner.forward(
        run.module.actor, rollout.batch, lambda each: [run.module.actor(each).logprobs]
    )
    row, sample = next((row, each) for row, each in enumerate(rollout.samples) if len(each.prompt.images) == 2)
    for folder in (run.folder / "policy", tmp_path / "exported"):
        result = Plain(folder)
        expected = result.logprobs(sample.prompt.content, rows[2]["images"], sample.response_ids)
        torch.testing.assert_close(rollout.batch.by_row(actual)[row], expected, atol=1e-4, rtol=0)
        tower = {name: each for name, each in result.model.state_dict().items() if ".vis" in name}
        assert any(not torch.equal(start[name], each) for name, each in tower.items()) == trains_tower
    if kind == "idefics3":
        assert AutoProcessor.from_pretrained(run.folder / "policy").image_processor.do_image_splitting is False
    loaded = RLHFModule.load_from_checkpoint(max((run.folder / "checkpoints").glob("*0*")))
    assert loaded.actor.vision.processor.args == args


def test_a_guarded_run_resumes_exactly_with_its_stored_examples(train, rows, tmp_path):
    options = {"data": {"val_files": rows[:2]}, "checkpoint_every": 2}
    whole = train(callbacks=recommended(), max_steps=4, model=GRPO | {"actor_lr": 1e-4}, **options)
    for steps in (2, 4):
        more = {"folder": tmp_path / "parts", "ckpt_path": "last", "model": GRPO | {"actor_lr": 1e-4}}
        parts = train(callbacks=recommended(), max_steps=steps, **more, **options)
    assert parts.column("actor/grad_norm") == whole.column("actor/grad_norm")

    first = [each.sample.prompt for each in parts.data.lab.archive.opening[0].responses]
    assert first == [each.sample.prompt for each in whole.data.lab.archive.opening[0].responses]
    assert {len(prompt.images) for prompt in first} == {0, 1, 2}
    with pytest.raises(UsageError, match="train_vision_tower was false in this run"):
        train(max_steps=5, **more | {"model": GRPO | {"train_vision_tower": True}}, **options)


def test_processor_args_cannot_change_under_a_resume_or_a_loaded_model(train, vlm, rows, tmp_path):
    args = {"do_image_splitting": False}
    run = train(data={"processor_args": args}, folder=tmp_path / "run", max_steps=1)

    with pytest.raises(UsageError, match=r"processor_args was \{'do_image_splitting': False\} in this run.* to \{\}"):
        train(folder=run.folder, ckpt_path="last")
    other = RolloutDataModule(rows, rows, [variety], 4, max_new_tokens=4)
    with pytest.raises(UsageError, match=r"loaded its model with the processor_args .* but the data has \{\}"):
        other.prepare(run.module)

    checkpoint, trainer = (
        max((run.folder / "checkpoints").glob("*0*")),
        RLHFTrainer(tmp_path / "val", accelerator="cpu"),
    )
    (metrics,) = trainer.validate(RLHFModule(vlm(), **GRPO), other, ckpt_path=checkpoint, verbose=False)
    assert "val/score" in metrics


def test_a_checkpoint_with_images_loads_its_model_once(train, monkeypatch):
    checkpoint = max((train(max_steps=1).folder / "checkpoints").glob("*0*"))
    monkeypatch.setattr(actor, "load_model", load_model := Mock(wraps=actor.load_model))
    assert RLHFModule.load_from_checkpoint(checkpoint).actor.vision is not None
    load_model.assert_called_once()


def test_turns_staleness_top_p_and_a_teacher(train, vlm):
    async def twice(episode):
        await episode.generate(max_new_tokens=3)
        episode.add_message("user", "Sure about <image>?")
        await episode.generate(max_new_tokens=3)

    data = {"rollout_function": twice, "max_new_tokens": 60, "max_staleness": 1, "top_p": 0.9}
    run = train(model={"algorithm": "grpo", "actor_lr": 0, "teacher": vlm()}, data=data, max_steps=3)
    assert max(map(abs, run.column("kl/engine"))) < 1e-5 and min(run.column("response/turns")) == 2


def test_half_precision(train):
    run = train("qwen3_vl", precision="bf16-mixed")
    assert max(map(abs, run.column("kl/engine"))) < 1e-2 and min(run.column("actor/grad_norm")) > 0


def test_a_loaded_model_with_its_processor(fit, vlm, rows):
    model, processor = AutoModelForImageTextToText.from_pretrained(vlm()), AutoProcessor.from_pretrained(vlm())
    before = model.lm_head.weight.clone()
    fit(
        policy=model,
        model=GRPO | {"tokenizer": processor},
        data={"train_files": rows, "rewards": [variety]},
        max_steps=1,
    )
    assert not torch.equal(model.lm_head.weight, before)


def test_a_vision_language_model_also_trains_on_text_alone(train, rows):
    run = train("qwen2_5_vl", GRPO | {"lora_rank": 2}, {"train_files": [rows[1]] * 4})
    assert max(map(abs, run.column("kl/engine"))) < 1e-6
    assert not [name for name, _ in run.module.named_parameters() if "visual" in name and "lora" in name]


def test_what_cannot_work_is_refused_by_name(train, fit, vlm, tiny, rows, tmp_path):
    with pytest.raises(UsageError, match=r"row 1 has an image, but .* is a llama model, which reads only text"):
        fit("llama", data={"train_files": rows})
    with pytest.raises(UsageError, match="reads only text"):
        TaskRun("sft", tmp_path / "sft", tiny(), data={"train_files": [rows[0] | {"completion": "a"}]})
    with pytest.raises(UsageError, match="a reward model reads only text"):
        TaskRun(
            "reward", tmp_path / "rm", vlm("gemma3"), data={"train_files": [rows[0] | {"chosen": "a", "rejected": "b"}]}
        )
    with pytest.raises(UsageError, match=r"takes no 'do_image_spliting'. Did you mean 'do_image_splitting'"):
        prepared(vlm(), rows, processor_args={"do_image_spliting": False})
    with pytest.raises(UsageError, match="has the model's placeholder for an image, but no image"):
        prepared(vlm(), [{"prompt": "<image>What?", "photo": rows[0]["images"]}], chat=True)
    with pytest.raises(UsageError, match="no row has an image in such a column"):
        prepared(vlm(), rows[:2], image_column="photo")

    module = RLHFModule(vlm("qwen3_vl"))
    RolloutDataModule(rows, None, [variety], 1, max_new_tokens=4).prepare(module)
    for option in ("pipeline_parallel_size", "sequence_parallel_size"):
        trainer = RLHFTrainer(tmp_path / option, accelerator="cpu", devices=2, strategy=ShardedStrategy(**{option: 2}))
        with pytest.raises(UsageError, match=f"{option} must be 1 in a run with images"):
            module.check_networks(dims_of(trainer))


def test_tiles_that_vllm_cannot_take_are_refused_before_it_starts(vlm, rows, monkeypatch):
    small = {"max_image_size": {"longest_edge": 16}, "image_seq_len": 1}
    problem = "tiles of .* only at 32 pixels, but the processor makes them 16"
    require_full_tiles(prepared(vlm(), rows)[0].host.policy_source)
    monkeypatch.setattr(VLLMServerEngine, "_inspect", Mock(side_effect=AssertionError("It asked the server.")))
    for engine in (VLLMEngine(), VLLMServerEngine()):
        with pytest.raises(UsageError, match=problem):
            prepared(vlm(), rows, engine=engine, processor_args=small)

    monkeypatch.setattr("lit_rlhf.datamodule.engine_for_gpus", VLLMEngine)
    data, _ = prepared(vlm(), rows, processor_args=small)
    data.trainer = Mock(lightning_module=data.host, world_size=1, **{"strategy.root_device": torch.device("cuda", 0)})
    with pytest.raises(UsageError, match=problem):
        data.setup("fit")


def test_check_refuses_them_for_the_gpus_of_another_machine(vlm, rows, tmp_path, capsys):
    small = {"max_image_size": {"longest_edge": 16}, "image_seq_len": 1}
    data = {"train_files": write_jsonl(tmp_path / "rows.jsonl", rows), "processor_args": small, "max_new_tokens": 4}
    data |= {"prompts_per_iteration": 2, "rewards": "tests/tiny.py:variety"}
    (config := tmp_path / "run.yaml").write_text(yaml.safe_dump({"model": {"policy": vlm()}, "data": data}))

    assert main(["check", f"--config={config}", "--device_memory=80"]) == 2
    assert "only at 32 pixels" in capsys.readouterr().err


def test_damage_inside_a_file_is_named_when_a_batch_takes_it(train, rows, tmp_path):
    data = bytearray(Path(draw(tmp_path / "a.png", (200, 200))).read_bytes())
    data[100:400] = bytes(300)
    (tmp_path / "a.png").write_bytes(data)
    file = write_jsonl(tmp_path / "rows.jsonl", [*rows[:3], {"prompt": "a", "image": "a.png"}])
    with pytest.raises(UsageError, match=r"rows.jsonl, line 4: the image .*a.png is damaged"):
        train(data={"train_files": file})


def test_check_fit_compare_and_chat(vlm, rows, tmp_path, capsys, monkeypatch):
    file = write_jsonl(tmp_path / "rows.jsonl", rows)
    reward = {"class_path": FunctionReward.__name__, "init_args": {"function": "tests.tiny.variety"}}
    data = {
        "train_files": file,
        "val_files": file,
        "prompts_per_iteration": 2,
        "max_new_tokens": 4,
        "rewards": [reward],
    }
    data |= {"processor_args": {"size": {"longest_edge": 32}}}
    config = {"model": {"policy": vlm()} | GRPO, "data": data, "trainer": {"max_steps": 1}}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    flags, run = ["--config", str(tmp_path / "config.yaml")], str(tmp_path / "run")

    assert main(["check", *flags]) == 0
    assert "<image>What?" in capsys.readouterr().out
    assert main(["fit", *flags, "--trainer.default_root_dir", run]) == 0
    assert len(read_metrics(run)) == 2
    capsys.readouterr()
    assert main(["compare", vlm(), run, *flags, "--output", str(tmp_path / "page.html")]) == 0
    assert json.loads(capsys.readouterr().out)["prompts"] == 4
    assert (tmp_path / "page.html").read_text().count("<img ") == 4

    plain, image = Plain(Path(run, "policy")), rows[0]["images"][0]
    inputs = plain.inputs([{"role": "user", "content": "<image>What?"}], [image])
    said = plain.model.generate(**inputs, max_new_tokens=6, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    monkeypatch.setattr("sys.stdin", io.StringIO("What?\n"))
    monkeypatch.setattr("lit_rlhf.cli.chat.printable", ascii)
    assert main(["chat", run, "--image", image, "--temperature", "0", "--max_new_tokens", "6"]) == 0
    assert capsys.readouterr().out.strip() == ascii(plain.processor.decode(said, skip_special_tokens=True))
