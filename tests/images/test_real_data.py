"""What real data sets, photos and rewards bring: no image is lost in silence, and none is decoded for nothing."""

import base64
import io
import json
import pickle
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
from PIL import Image

from lit_rlhf import DemonstrationDataModule, RLHFModule, RolloutDataModule, SFTModule, UsageError
from lit_rlhf.cli import main
from lit_rlhf.data.sequences import RowEncoder
from lit_rlhf.host import ModelSource
from lit_rlhf.images import ImageFile
from lit_rlhf.models import vision_probe
from lit_rlhf.models.processor import Processor
from lit_rlhf.prompts import tables
from lit_rlhf.prompts.columns import Columns
from lit_rlhf.rewards.base import Progress
from lit_rlhf.rewards.signatures import Signature
from lit_rlhf.rollout import Prompt, Sample
from tests.images.vlms import Plain, draw
from tests.tiny import variety, write_jsonl


def images_in(**columns):
    (record,) = Columns().read([[{"prompt": "a", **columns}]])
    return [image.decode().tobytes() for image in record.images]


def test_a_cell_that_means_an_image_is_read_or_refused(tmp_path):
    for path in (Path(draw(tmp_path / name)) for name in ("a.png", "a.jpg")):
        expected = [Image.open(path).tobytes()]
        assert images_in(image=base64.b64encode(path.read_bytes()).decode()) == expected
        assert images_in(images=np.array([{"bytes": path.read_bytes()}])) == expected
        assert images_in(image=str(path), images=[path]) == expected
    for cell in ("https://example.invalid/photo?id=3", "s3://bucket/7", "{'bytes': b'\\x89PNG'}", "[a.png, b.png]"):
        with pytest.raises(UsageError, match="row 1: the image"):
            images_in(image=cell)
    with pytest.raises(UsageError, match="must be a path, bytes or a PIL image"):
        images_in(image=np.zeros((4, 4, 3), np.uint8))


def test_marks_without_images_are_reported_once(vlm, rows):
    elsewhere = [{"prompt": "<image>What?", "completion": "a", "photo": rows[0]["images"]}] * 2
    for data, kind in (
        (RolloutDataModule(elsewhere, None, [variety], 1, max_new_tokens=4), RLHFModule),
        (DemonstrationDataModule(elsewhere), SFTModule),
    ):
        with pytest.warns(UserWarning, match="row 1 has <image> but no image.*data.image_column") as caught:
            data.prepare(kind(vlm("qwen2_5_vl")))
        assert sum("but no image" in str(each.message) for each in caught) == 1


def test_a_photo_has_its_upright_size_whatever_follows_it(tmp_path):
    (exif := Image.Exif())[0x0112] = 6
    Image.new("RGB", (64, 48)).save(file := io.BytesIO(), "jpeg", exif=exif)
    (tmp_path / "a.jpg").write_bytes(file.getvalue() + b"a video")
    image = ImageFile.checked(str(tmp_path / "a.jpg"), "")
    assert (image.width, image.height) == image.decode().size == (48, 64)


def test_the_bound_holds_where_tiles_follow_the_shape(vlm, monkeypatch):
    monkeypatch.setattr("lit_rlhf.models.processor.EXACT_SIZES", 0)
    processor = Processor(ModelSource(vlm()), {"image_seq_len": 256})
    for size in ((112, 62), (62, 112), (100, 100), (128, 64)):
        exact = processor(processor.image_token, [Image.new("RGB", size)], "")["input_ids"].shape[1]
        assert exact <= processor.most_tokens(ImageFile("", "", *size)) < 1.2 * exact


def test_heavy_rows_are_read_a_few_at_a_time(tmp_path, monkeypatch):
    table = pyarrow.table({"image": [np.random.default_rng(at).bytes(1000) for at in range(20)]})
    pyarrow.parquet.write_table(table, tmp_path / "rows.parquet")
    sizes = []
    monkeypatch.setattr(tables, "_BATCH_BYTES", 4500)
    monkeypatch.setattr(tables, "_require_limits", lambda batch, *_: sizes.append(len(batch)))
    for read in (tables.read_parquet(tmp_path / "rows.parquet"), tables.read_object(table.to_pandas(), "it", ())):
        found = [(origin.rpartition(" ")[2], row) for origin, row in read]
        assert found == [(str(number), row) for number, row in enumerate(table.to_pylist(), 1)]
    assert max(sizes) <= 4


def test_demonstrations_that_surely_fit_are_not_tokenised_at_the_start(vlm, rows, monkeypatch):
    tokenised, uncut = [], RowEncoder.uncut
    monkeypatch.setattr("lit_rlhf.data.screening.MEASURED_EXACTLY", 1)
    monkeypatch.setattr(RowEncoder, "uncut", lambda self, row: tokenised.append(len(row.images)) or uncut(self, row))
    examples = [rows[at] | {"completion": "a"} for at in (1, 0, 0, 3, 2, 2)] + [rows[0] | {"completion": "a" * 460}]
    data, module = DemonstrationDataModule(examples), SFTModule(vlm())
    with pytest.warns(UserWarning, match="1 of 7 training rows are over the limit of 512 tokens.*row 7"):
        data.prepare(module)
    assert [count for count in tokenised if count] == [1, 2, 1]
    assert module.policy_source.processor.most_images == 2


def test_kwargs_decode_no_image_until_it_is_read(tmp_path):
    signature, path = Signature(lambda completions, **columns: [0], {}), tmp_path / "later.png"
    signature.has_images = True
    sample = Sample(Prompt("a", images=(ImageFile(str(path), ""),)), "b", (1,), False)
    (offer,) = pickle.loads(pickle.dumps(signature.offers([sample], Progress())))
    draw(path)
    assert [image.size for image in offer["image"]] == [image.size for (image,) in offer["images"]] == [(40, 24)]


def test_score_gives_a_function_the_images_of_a_rollouts_file(tmp_path, rows, capsys):
    code = "def width(images): return sum(image.width for image in images)\ndef length(response): return len(response)"
    (tmp_path / "seeing.py").write_text(code)
    for name, images, scores in (("width", rows[2]["images"], [56, 0]), ("length", ["gone.png"], [1, 2])):
        file = write_jsonl(tmp_path / "rows.jsonl", [{"response": "a", "images": images}, {"response": "bb"}])
        assert main(["score", "--reward", f"{tmp_path}/seeing.py:{name}", file]) == 0
        assert [json.loads(line)["score"] for line in capsys.readouterr().out.splitlines()] == scores


def test_an_episode_cannot_add_an_image(fit, vlm, rows):
    async def shows(episode):
        await episode.generate(max_new_tokens=2)
        episode.add_message("user", [{"type": "image"}])

    data = {"train_files": rows, "rewards": [variety], "rollout_function": shows, "max_new_tokens": 40}
    with pytest.raises(UsageError, match="Only the prompt can hold images"):
        fit(policy=vlm(), model={"algorithm": "grpo"}, data=data, max_steps=1)


@pytest.mark.parametrize("kind", ["idefics3", "qwen2_5_vl"])
def test_an_exported_adapter_is_a_model_again(fit, vlm, rows, tmp_path, kind):
    model = {"algorithm": "grpo", "actor_lr": 1e-2, "lora_rank": 2, "train_vision_tower": True}
    data = {"train_files": rows, "rewards": [variety], "samples_per_prompt": 3}
    run = fit(policy=vlm(kind), model=model, data=data, max_steps=1)
    assert main(["export", str(run.folder), str(tmp_path / "adapter"), "--adapter"]) == 0

    again = fit(policy=str(tmp_path / "adapter"), model={"algorithm": "grpo", "actor_lr": 0}, data=data, max_steps=1)
    torch.testing.assert_close(again.module.actor.lm.state_dict(), Plain(run.folder / "policy").model.state_dict())


def test_the_probe_switches_tf32_off_for_convolutions_and_on_again():
    with vision_probe._exact_convolutions():
        assert torch.backends.cudnn.conv.fp32_precision == "ieee"
    assert torch.backends.cudnn.allow_tf32
