"""Images as people store them, and what is said of bad ones."""

import base64
import io
import json
import pickle
from pathlib import Path

import datasets
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image, ImageOps

from lit_rlhf import UsageError
from lit_rlhf.cli import main
from lit_rlhf.data.layouts import Layouts
from lit_rlhf.errors import UsageWarning
from lit_rlhf.images import ImageFile, MultimodalIds
from lit_rlhf.prompts.columns import Columns
from tests.images.vlms import draw
from tests.tiny import write_jsonl

ASKED = [{"role": "user", "content": "<image>What?"}]


def user(*parts):
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "What?"}]}]


def read(source, **options):
    return list(Columns(**options).read([source]))


def pixels(image):
    return image.decode().tobytes() if isinstance(image, ImageFile) else Image.open(image).tobytes()


@pytest.fixture
def png(tmp_path):
    return Path(draw(tmp_path / "a.png"))


def layouts(png):
    data, plain = png.read_bytes(), [{"role": "user", "content": "What?"}]
    url = f"data:image/png;base64,{base64.b64encode(data).decode()}"
    return {
        "verl": {"prompt": ASKED, "images": [{"bytes": data, "path": "gone.png"}]},
        "verl, by path": {"prompt": ASKED, "images": [{"image": f"file://{png}"}]},
        "TRL": {"prompt": plain, "image": Image.open(png)},
        "TRL, with a part": {"prompt": user({"type": "image", "text": None}), "images": [data]},
        "a part with a path": {"prompt": user({"type": "image", "path": str(png)})},
        "OpenAI": {"prompt": user({"type": "image_url", "image_url": {"url": url}})},
        "both": {"prompt": user({"type": "image", "image": png}), "Images": [png]},
    }


def test_every_layout_gives_the_same_row(png):
    for name, row in layouts(png).items():
        (record,) = read([row])
        assert (record.content, record.columns) == (ASKED, {}), name
        assert list(map(pixels, record.images)) == [pixels(png)], name


def test_files_and_datasets_with_none_one_and_two(tmp_path, png, monkeypatch):
    other = Path(draw(tmp_path / "b, c.jpg", seed=1))
    rows = [
        {"prompt": "No", "images": []},
        {"prompt": "One", "images": [png]},
        {"prompt": "Two", "images": [other, png]},
    ]
    named = [row | {"images": [path.name for path in row["images"]]} for row in rows]
    stored = [row | {"images": [{"bytes": path.read_bytes(), "path": None} for path in row["images"]]} for row in rows]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(stored), tmp_path / "rows.parquet")
    datasets.Dataset.from_list(named).to_pandas().assign(images=[str(row["images"]) for row in named]).to_csv(
        tmp_path / "rows.csv"
    )
    dataset = datasets.Dataset.from_list(stored).cast_column("images", datasets.List(datasets.Image()))
    monkeypatch.chdir(tmp_path.parent)  # so that only the file's own folder has them

    for source in (
        write_jsonl(tmp_path / "rows.jsonl", named),
        tmp_path / "rows.parquet",
        tmp_path / "rows.csv",
        dataset,
    ):
        records = read(source)
        assert [record.content for record in records] == ["No", "<image>One", "<image><image>Two"]
        assert [list(map(pixels, record.images)) for record in records] == [
            list(map(pixels, row["images"])) for row in rows
        ]


def test_a_column_image_that_holds_none_stays_a_column(png):
    (record,) = read([{"prompt": "Fix the <image> tag.", "image": "python:3.11-slim"}])
    assert (record.images, record.columns) == ((), {"image": "python:3.11-slim"})
    (record,) = read([{"prompt": "a", "image": str(png)}], images=False)
    assert (record.images, record.columns) == ((), {"image": str(png)})
    assert read([{"prompt": "a", "Photo": str(png)}], images="photo")[0].images[0].path == str(png)


def test_demonstrations_and_pairs(png):
    def only(row, of_pairs):
        (record,) = Layouts(of_pairs, has_template=True).read([[row]], ["train"])
        return record.content, len(record.images)

    yes, no = ([{"role": "assistant", "content": text}] for text in ("yes", "no"))
    asked = user({"type": "image", "image": str(png)})
    llava = [{"from": "human", "value": "<image>What?"}, {"from": "gpt", "value": "yes"}]
    assert only({"conversations": llava, "image": png}, False) == (ASKED, 1)
    assert only({"prompt": "What?", "completion": "yes", "image": png}, False) == (ASKED, 1)
    assert only({"chosen": asked + yes, "rejected": asked + no}, True) == (ASKED, 1)
    assert only({"prompt": user({"type": "image"}), "chosen": yes, "rejected": no, "images": [png]}, True) == (ASKED, 1)
    with pytest.raises(UsageError, match="row 1 has an image in a response"):
        only({"prompt": "Draw", "completion": "<image>", "image": png}, False)


def saved(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return read([{"prompt": "a", "image": file.getvalue()}])[0].images[0].decode()


def test_an_image_is_read_as_a_viewer_shows_it(png):
    upright = Image.open(png)
    (exif := Image.Exif())[0x0112] = 6
    sideways = upright.transpose(Image.Transpose.ROTATE_90)
    assert saved(sideways, "png", exif=exif).tobytes() == upright.tobytes()
    assert saved(sideways, "jpeg", exif=exif).size == upright.size
    assert saved(upright.quantize(), "gif").tobytes() == upright.quantize().convert("RGB").tobytes()

    clear = Image.new("RGBA", (2, 1))
    clear.putpixel((1, 0), (255, 0, 0, 255))
    palette = Image.new("P", (2, 1))
    palette.putpalette([0, 0, 0, 255, 0, 0])
    palette.putpixel((1, 0), 1)
    for shown in (saved(clear, "png"), saved(clear, "webp", lossless=True), saved(palette, "png", transparency=0)):
        assert shown.tobytes() == bytes([255, 255, 255, 255, 0, 0])

    assert saved(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "jpeg").getpixel((0, 0)) == pytest.approx(
        (255, 0, 0), abs=2
    )
    assert saved(Image.new("I;16", (2, 2), 128 * 257), "png").getpixel((0, 0)) == (128, 128, 128)
    assert saved(ImageOps.grayscale(upright), "png").mode == "RGB"


def test_a_bad_image_is_named_with_its_file_and_row(tmp_path, png):
    jpeg = Path(draw(tmp_path / "whole.jpg", (300, 300)))
    (tmp_path / "cut.jpg").write_bytes(jpeg.read_bytes()[:-900])
    (tmp_path / "cut.png").write_bytes(png.read_bytes()[:200])
    (tmp_path / "page.png").write_text("<html>Not found</html>")
    (tmp_path / "motion.jpg").write_bytes(jpeg.read_bytes() + b"a video")
    Image.new("1", (9000, 9000)).save(tmp_path / "huge.png")
    problems = {
        "gone.png": "gone.png does not exist",
        "cut.jpg": "cut.jpg is damaged",
        "cut.png": "cut.png is damaged",
        "page.png": "page.png is damaged, or of none of the formats",
        "huge.png": "huge.png is over the limit of 80,000,000 pixels",
        "https://example.invalid/a.png": "is an address",
    }
    for name, problem in problems.items():
        file = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "a", "image": each} for each in ("motion.jpg", name)])
        with pytest.raises(UsageError, match=rf"rows.jsonl, line 2: the image .*{problem}"):
            read(file)


def test_marks_must_match_images_and_a_path_must_be_clear(tmp_path, png, monkeypatch):
    for text, images in (("<image><image>", [png]), ("<image>", []), ("<image>", [png, png])):
        with pytest.raises(UsageError, match=f"row 1 has {text.count('<')} places for images .* gives {len(images)}"):
            read([{"prompt": text, "images": images}])
    file = write_jsonl(tmp_path / "data" / "rows.jsonl", [{"prompt": "a", "image": "a.png"}])
    monkeypatch.chdir(tmp_path)
    assert read(file)[0].images[0].path == str(png)
    draw(tmp_path / "data" / "a.png")
    with pytest.raises(UsageError, match=r"could be .*data/a.png or .*a.png"):
        read(file)


@pytest.mark.parametrize(
    "columns",
    [
        {"videos": [{"video": "file:///clips/a.mp4", "fps": 2}]},
        {"videos": [["frame1.jpg", "frame2.jpg"]]},
        {"Videos": "['a.MOV']"},
        {"video": {"bytes": b"film", "path": None}},
    ],
    ids=["verl", "frames", "CSV", "dataset"],
)
def test_a_column_of_videos_gets_a_warning_and_stays_for_the_rewards(columns):
    row, problem = {"prompt": "What?", "completion": "That."} | columns, "The column '[Vv]ideos?' holds videos"
    with pytest.warns(UsageWarning, match=problem):
        assert read([row])[0].columns.items() >= columns.items()
    with pytest.warns(UsageWarning, match=problem):
        list(Layouts(False, {}).read([[row]], ["train"]))
    assert read([row], images=False)[0].content == "What?"


@pytest.mark.parametrize("cell", [[], None, "", 3, "Funny cats"])
def test_a_column_that_holds_no_video_stays(cell, usage_warnings):
    assert read([{"prompt": "What?", "videos": cell}])[0].columns == {"videos": cell}
    assert usage_warnings() == []


def test_the_prompts_command_prints_paths(tmp_path, png, capsys):
    assert main(["prompts", write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "What?", "image": "a.png"}])]) == 0
    assert json.loads(capsys.readouterr().out) == {"prompt": "<image>What?", "ground_truth": None, "images": [str(png)]}


def test_ids_are_equal_only_with_their_images():
    first, second = (MultimodalIds((1, 2), [ImageFile(name, "")], (1,)) for name in "ab")
    assert len({first, second, (1, 2), pickle.loads(pickle.dumps(first))}) == 3
    assert first != second and (1, 2) != first  # noqa: SIM300
    with pytest.raises(TypeError):
        type(first)(iter(first))  # as torch and Lightning copy a batch
    longer = first + (3,)  # noqa: RUF005
    assert (tuple(longer), longer.images, longer.unexpanded) == ((1, 2, 3), first.images, (1, 3))
