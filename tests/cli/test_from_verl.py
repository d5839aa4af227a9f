import re
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

from lit_rlhf.cli.configured import ConfiguredRun
from lit_rlhf.verl import time_limit
from lit_rlhf.verl.launch import read_launch
from tests.tiny import ROOT, read_metrics

SCRIPT = str(ROOT / "tests/verl/launch.sh")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("DEVICE", "POLICY", "DATA_DIR", "GPUS", "REWARD_FILE"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize("estimator", ["gae", "grpo"])
def test_each_common_key_is_in_the_config_or_on_standard_error(command, estimator):
    keys = [override.lstrip("+").partition("=")[0] for override in read_launch([SCRIPT, estimator]).overrides]

    status, out, err = command("from-verl", SCRIPT, estimator)

    lists = " ".join(line.split(": ")[1] for line in err.splitlines()[:-1])
    in_config, reported = (set(re.findall(r"[\w.]+\w", text)) for text in (out, lists))
    assert status == 0 and len(keys) > 90
    assert [key for key in keys if (key in in_config) == (key in reported)] == []
    assert "unsupported" not in err and "unresolved" not in err


@pytest.mark.filterwarnings("ignore:.*reverse KL")
@pytest.mark.parametrize("estimator", ["gae", "grpo"])
def test_its_config_trains(command, tiny, monkeypatch, estimator):
    for name, words in (("train", "abcdefgh"), ("test", "ij")):
        rows = [
            {"data_source": "openai/gsm8k", "prompt": [{"role": "user", "content": word}]}
            | {"reward_model": {"style": "rule", "ground_truth": "7"}}
            for word in words
        ]
        pq.write_table(pa.Table.from_pylist(rows), f"{name}.parquet")
    if estimator == "grpo":
        signature = "data_source, solution_str, ground_truth, extra_info=None"
        Path("mine.py").write_text(f"def compute_score({signature}):\n    return solution_str.count('a')")
        monkeypatch.setenv("REWARD_FILE", "mine.py")
    monkeypatch.setenv("POLICY", tiny("llama"))
    monkeypatch.setenv("DATA_DIR", ".")
    Path("run.yaml").write_text(command("from-verl", SCRIPT, estimator)[1])

    status, _, err = command("fit", "-c", "run.yaml", "--trainer.devices=1", "--data.engine=TorchEngine")

    assert status == 0, err
    rows = read_metrics(f"runs/{estimator}")
    assert [(row["step"], bool(row["val/score"])) for row in rows] == [("1", False), ("2", True)]
    assert float(rows[0]["kl/coef"]) == pytest.approx({"gae": 0.002, "grpo": 0.003}[estimator])
    assert float(rows[0]["response/count"]) == {"gae": 4, "grpo": 16}[estimator]
    assert float(rows[1]["actor/grad_norm"]) > 0 and ("critic/loss" in rows[0]) == (estimator == "gae")
    assert "no effect" not in err and Path(f"runs/{estimator}/policy/config.json").exists()


def test_every_option_that_it_can_write_exists(command):
    keys = (
        "model.path=m model.lora_rank=8 model.target_modules=[q_proj] model.trust_remote_code=True data.seed=1 "
        "critic.model.path=c actor.optim.betas=[0.9,0.95] actor.optim.warmup_style=cosine actor.optim.min_lr_ratio=0.1 "
        "actor.optim.lr_warmup_steps=3 data.prompt_key=q +data.apply_chat_template_kwargs.enable_thinking=False "
        "algorithm.filter_groups.enable=True algorithm.filter_groups.metric=acc rollout.n=2 rollout.top_k=5 "
        "algorithm.rollout_correction.rollout_is=token reward_model.enable=True reward_model.model.path=r "
        "reward_model.model.trust_remote_code=True reward_model.overlong_buffer.enable=True rollout.dtype=bfloat16 "
        "reward_model.overlong_buffer.len=4 actor.megatron.tensor_model_parallel_size=2 trainer.nnodes=2 "
        "actor.ulysses_sequence_parallel_size=2 actor.fsdp_config.fsdp_size=4 actor.fsdp_config.offload_policy=True "
        "trainer.n_gpus_per_node=8 trainer.max_actor_ckpt_to_keep=3 trainer.logger=wandb trainer.experiment_name=e"
    )
    Path("run.yaml").write_text(command("from-verl", *keys.split())[1])

    cli = ConfiguredRun("fit", ["-c", "run.yaml", "--trainer.accelerator=cpu"])

    dims = cli.trainer.strategy.dims
    assert (dims.tensor_size, dims.sequence_size, dims.shard_size, dims.cpu_offload) == (2, 2, 4, True)
    assert [reward.name for reward in cli.datamodule.mix.rewards] == [
        cli.datamodule.dynamic_sampling.judged_by,
        "overlong",
    ]


def test_the_script_never_runs_and_what_would_need_it_to_is_reported(command, monkeypatch):
    monkeypatch.delenv("MY_MODEL", raising=False)
    Path("run.sh").write_text(
        "touch plain; echo a > redirected; N=$(touch substituted; echo 4); X=`touch quoted`\n"
        "python -m verl.trainer.main_ppo trainer.nnodes=$((N * 2)) actor_rollout_ref.model.path=$MY_MODEL/7b "
        "trainer.experiment_name=run_$(date +%s) data.train_batch_size=512 | tee log"
    )

    status, out, err = command("from-verl", "run.sh")

    assert status == 0 and [path.name for path in Path().iterdir()] == ["run.sh"]
    for line in ("trainer.nnodes: $(touch ...)", "model.path: $MY_MODEL", "experiment_name: $(date ...)"):
        assert line in err and line in out
    config = yaml.safe_load(out)
    assert config["data"]["prompts_per_iteration"] == 512
    assert "policy" not in config["model"] and not {"num_nodes", "default_root_dir"} & config["trainer"].keys()


def test_a_secret_reaches_neither_the_config_nor_the_report(command):
    keys = ["+ray_kwargs.ray_init.runtime_env.env_vars.HF_TOKEN", "+custom_reward_function.reward_kwargs.api_key"]
    _, out, err = command("from-verl", "custom_reward_function.path=r.py", *(f"{key}=sk-123" for key in keys))
    assert "sk-123" not in out + err and "api_key stays out of the config" in err


@pytest.mark.parametrize(("arguments", "cause"), [([], "Give a verl launch script"), (["no.sh"], "no.sh is neither")])
def test_a_mistake_gets_one_line(command, arguments, cause):
    status, out, err = command("from-verl", *arguments)
    assert (status, out) == (2, "") and err.count("\n") == 1 and cause in err


def test_a_secret_inside_a_value_stays_out_too(command):
    kwargs = "+custom_reward_function.reward_kwargs={judge:{api_key:sk-123,n:1}}"
    _, out, err = command(
        "from-verl", "custom_reward_function.path=r.py", kwargs, "data.train_files=s3://me:sk-123@a/b"
    )
    data = yaml.safe_load(out)["data"]

    assert "sk-123" not in out + err and "a key in its value stays out" in err
    assert data["train_files"] == ["s3://a/b"]
    assert data["rewards"][0]["init_args"]["kwargs"] == {"judge": {"api_key": None, "n": 1}}


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("[[ " + "a" * 60 + "b =~ ^(a+)+$ ]]", "takes over"),
        ("main_ppo rollout.n=" + "9" * 400 + ".0", "must be a whole number"),
        ("main_ppo a=" + "x" * 5000 + " b='" + "${a}" * 300 + "'", "grow past"),
    ],
    ids=["backtracking", "infinite", "interpolation"],
)
def test_an_oversized_launch_is_refused(command, tmp_path, monkeypatch, script, cause):
    if cause == "takes over":
        monkeypatch.setattr(time_limit, "MAX_SECONDS", 0.05)
    (tmp_path / "run.sh").write_text(script)
    status, _, err = command("from-verl", tmp_path / "run.sh")
    assert status == 2 and cause in err
