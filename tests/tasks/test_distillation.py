import pytest
import torch
from transformers import AutoModelForCausalLM

from lit_rlhf import UsageError
from lit_rlhf.callbacks import recommended
from tests.parallel.launch import on_ranks, report
from tests.tiny import PROMPTS, WORDS, Gradients, Run, build_model, read_jsonl


def logprobs(model, sample):
    ids = torch.tensor([sample.prompt.ids + sample.response_ids])
    return model(ids).logits[0, :-1].log_softmax(-1).gather(-1, ids[0, 1:, None])[len(sample.prompt.ids) - 1 :, 0]


def test_alone_each_token_is_pushed_by_its_log_ratio_to_the_teacher(fit, tiny):
    seen, model = Gradients(), {"teacher": tiny("llama"), "teacher_coef": 0.5, "mini_batches": 1}
    run = fit(model=model, data={"rewards": []}, callbacks=[seen], max_steps=1)

    student, teacher = (AutoModelForCausalLM.from_pretrained(folder) for folder in (tiny(), tiny("llama")))
    for parameter in student.parameters():
        parameter.data *= 1.2
    own, taught = ([logprobs(each, sample) for sample in seen.rollouts[0].samples] for each in (student, teacher))
    rewards = (torch.cat(taught) - torch.cat(own)).detach()
    (-0.5 * rewards * torch.cat(own)).mean().backward()

    (gradient,) = seen.updates
    torch.testing.assert_close(gradient, {f"actor.lm.{name}": p.grad for name, p in student.named_parameters()})
    assert run.column("kl/teacher") == pytest.approx([-float(rewards.mean())], abs=1e-5) and run.module.critic is None
    scores = [row["score"] for row in read_jsonl(run.folder / "rollouts/step_000001.jsonl")]
    assert scores == pytest.approx([(b - a).mean().item() for a, b in zip(own, taught, strict=True)], abs=1e-5)


def first_gradient(folder, policy, devices=1, data=(), **model):
    seen, data = Gradients(), {"samples_per_prompt": 4} | dict(data)
    Run(folder, policy, {"algorithm": "grpo", "kl_coef": 0} | model, data, [seen], max_steps=1, devices=devices)
    return seen.updates[0]


def on_two(folder, policy, teacher):
    report(folder, first_gradient(folder / "two", policy, 2, teacher=teacher))


def test_beside_rewards_the_gradients_add_up_on_one_rank_and_on_two(tmp_path, tiny):
    rewarded = first_gradient(tmp_path / "a", tiny())
    taught = first_gradient(tmp_path / "b", tiny(), data={"rewards": []}, teacher=tiny("llama"))
    both = first_gradient(tmp_path / "c", tiny(), teacher=tiny("llama"))
    torch.testing.assert_close(both, {name: rewarded[name] + taught[name] for name in both})
    torch.testing.assert_close(on_ranks(on_two, tmp_path, tiny(), tiny("llama"))[0], both)


def test_a_guarded_run_cuts_the_held_out_kl_and_is_left_alone(fit, tiny):
    data = {"rewards": [], "val_files": PROMPTS, "val_samples_per_prompt": 8, "samples_per_prompt": 8}
    run = fit(model={"teacher": tiny("llama"), "mini_batches": 1}, data=data, callbacks=recommended(), max_steps=30)
    first, *_, last = run.column("val/teacher_kl")
    assert 0 < last < first / 2 and run.column("val/score") == pytest.approx(
        [-each for each in run.column("val/teacher_kl")]
    )
    assert not [event for event in run.events if event["action"] in ("rollback", "stop", "pause")]


@pytest.mark.parametrize("words", [WORDS[::-1], WORDS[:-1]])
def test_a_teacher_with_another_vocabulary_is_refused(fit, tmp_path, words):
    with pytest.raises(UsageError, match=r"The teacher .* has another vocabulary than the policy"):
        fit(model={"teacher": build_model(tmp_path / "teacher", words=words)})
