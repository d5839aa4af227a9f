"""Says in words how a run went.

The diagnosis replays the conditions of `recommended.yaml`, so it sees what the callbacks see. It judges the iterations
that led to the policy, so what a rollback undid is reported but not held against the run. Scores are not compared
across a new baseline.

"Start" is a mean over up to five iterations, as far as they agree within noise, and "end" over up to five, or 50 in a
long run. The score has risen if the training or validation score gained more than 2.5 standard errors, judged by its
own scatter. KLs are in nats per token.

The first fault that holds at the run's end gives the verdict, and the others are listed under it. Of reward hacking and
the early signs, the one that showed first comes first.
"""

from dataclasses import dataclass, replace
from statistics import median

from lit_rlhf.conditions.metric_names import DIVERSITY, ENGINE_KL, ENTROPY, KL, KL_COEF, SCORE, TASK_SCORE, VALIDATION
from lit_rlhf.events import Event
from lit_rlhf.history.restore_point import restore_point
from lit_rlhf.history.run import Run
from lit_rlhf.logs.options import in_their_options
from lit_rlhf.report.analysis import EDGE, RunAnalysis
from lit_rlhf.report.event_summary import describe_events
from lit_rlhf.report.faults import FAR_KL, LOW_ENTROPY, Faults
from lit_rlhf.report.findings import Finding, is_steered, more_penalty, movements, scaled_rate
from lit_rlhf.report.score_drop import ScoreDrop, find_score_drop, leading_with
from lit_rlhf.report.supervised import supervised_findings
from lit_rlhf.report.words import counted, number, sentence

# Iterations after which a flat score means something. A run that is still going gets the benefit of the doubt.
ENOUGH, ENOUGH_WHILE_GOING = 8, 20
TOLD_ROLLBACKS = 3


@dataclass(frozen=True)
class Diagnosis:
    verdict: Finding
    others: list[Finding]  # further faults, often the first one's effects
    notes: list[str]
    kept: RunAnalysis  # the iterations whose learning the policy holds
    drop: ScoreDrop | None = None


def diagnose(run: Run) -> Diagnosis:
    # If a callback ended the run and put back earlier weights, what it ended is what needs explaining.
    analysis = RunAnalysis(run.history, [event for event in run.events if event is not run.stop])
    faults = Faults(run, analysis)
    rollbacks = [event for event in run.events if event.action == "rollback"]
    is_rl = run.task == "rl"
    findings = faults.find() if is_rl else supervised_findings(run, analysis)
    verdict, *others = findings or [_without_fault(run, analysis, rollbacks)]

    notes, drop = describe_events(run), find_score_drop(analysis)
    if drop and verdict.tone == "good":
        notes.append(f"{drop.sentence} It has not come back.")
    elif drop:
        verdict = leading_with(drop, verdict, analysis)
    if verdict.tone == "good" and is_rl:
        notes += _caveats(analysis, faults)
    if run.log:
        verdict = replace(verdict, advice=_for_its_trainer(run, analysis, verdict, has_fault=bool(findings or drop)))
        notes = [in_their_options(note, run.trainer) for note in notes]
    return Diagnosis(verdict, others, notes, RunAnalysis(run.history, run.events) if run.stop else analysis, drop)


def _for_its_trainer(run: Run, analysis: RunAnalysis, verdict: Finding, has_fault: bool) -> list[str]:
    """The advice on a bare log, which no callback has taken back to healthy weights."""
    advice = list(filter(None, (in_their_options(each, run.trainer) for each in verdict.advice)))
    if not has_fault or verdict.tone != "bad":
        return advice
    lasting = [alarm.since for alarm in analysis.alarms.values() if alarm.lasts]
    since = min([*lasting, *filter(None, [verdict.since])], default=None)
    return advice if since is None else [restore_point(run, since).sentence, *advice]


def _without_fault(run: Run, analysis: RunAnalysis, rollbacks: list[Event]) -> Finding:
    """With none of those faults, the first of these applies.

    - Unstable: `Rollback` used up its retries.
    - Rolled back: fewer than five iterations have followed a rollback, or fewer than the retry before it took to fail.
    - No gain: the score has risen after a rollback, but not task/score, or not validation.
    - Healthy: the score has risen. A kl/ref above 0.5 gets a caution, unless the reward is right or wrong.
    - No learning: it has not risen in 8 iterations, or 20 while the run is going, or 3 without any gradient.
    - Too early to tell: none of these.
    """
    evidence = movements(analysis, SCORE, VALIDATION, KL, DIVERSITY, ENTROPY)
    gentler = [*scaled_rate(analysis, 1 / 3), *more_penalty(run, analysis)]
    if run.stop and rollbacks and run.stop.callback == rollbacks[-1].callback:
        summary = f"It went wrong again after each of {counted(len(rollbacks), 'rollback')}."
        return Finding("Unstable", summary, evidence, gentler)
    if rollbacks and run.last_step - rollbacks[-1].step < EDGE:
        summary = "Too few iterations have followed the rollback to show that the run recovered."
        return Finding("Rolled back", summary, evidence, [] if run.is_going else gentler, tone="unsure")
    if rollbacks and analysis.learnt():
        return _after_rollbacks(run, analysis, rollbacks, evidence)
    if analysis.learnt():
        return _healthy(run, analysis, evidence)
    causes = _obstacles(run, analysis)
    length = counted(analysis.iterations, "iteration") + (" that were not undone" if rollbacks else "")
    is_stuck = analysis.no_learning_cause or (not run.is_going and analysis.iterations >= 3 and analysis.never_updated)
    if is_stuck or analysis.iterations >= (ENOUGH_WHILE_GOING if run.is_going else ENOUGH):
        advice = list(causes.values()) or [
            "Run more iterations, or raise `--data.prompts_per_iteration`, so that a small gain shows above the noise.",
            *scaled_rate(analysis, 3),
        ]
        summary = " ".join([f"In {length}, the score has not risen by more than noise.", *list(causes)[:1]])
        return Finding("No learning", summary, [*evidence[:3], *list(causes)[1:]], advice)
    summary = f"No fault shows in {length}, and no clear gain yet."
    return Finding("Too early to tell", summary, evidence, tone="unsure")


def _healthy(run: Run, analysis: RunAnalysis, evidence: list[str]) -> Finding:
    advice = ["Nothing."]
    has_levelled = analysis.end(VALIDATION) <= analysis.halfway(VALIDATION)
    if _has_strayed(analysis) and analysis.end(KL_COEF) == 0:  # as a hack begins
        advice = more_penalty(run, analysis)
    elif analysis.score_rose(since=0.5) and not has_levelled and not run.is_going:
        advice.append("The score still rose in the second half, so a higher `--trainer.max_steps` may add more.")
    if gaps := analysis.values(ENGINE_KL):
        evidence = [*evidence, f"Sampler and trainer agree: their KL is {number(median(gaps))}."]
    summary = "The score rose by more than noise, and no fault shows."
    return Finding("Healthy", summary, evidence, [" ".join(advice)], tone="good")


def _after_rollbacks(run: Run, analysis: RunAnalysis, rollbacks: list[Event], evidence: list[str]) -> Finding:
    if not analysis.gained():
        summary = f"After {counted(len(rollbacks), 'rollback')}, the policy does the task no better than at the start."
        advice = ["Read why it was rolled back, and fix that: often the reward pays for something besides the task."]
        return Finding("No gain", summary, [*movements(analysis, TASK_SCORE), *evidence], advice)
    last = rollbacks[-1]
    is_relapse = any(event.restored_step == last.restored_step for event in rollbacks[:-1])
    if is_relapse and run.last_step - last.step <= last.step - rollbacks[-2].step:
        summary = "The retry before the last took longer than this to go wrong again, so the run may not be cured."
        return Finding("Rolled back", summary, evidence, scaled_rate(analysis, 1 / 3), tone="unsure")
    retry = next((metrics for step, metrics in analysis.rows if step > rollbacks[-1].step), {})
    options = {"actor_lr": retry.get("actor/lr"), "kl_coef": retry.get(KL_COEF)}
    flags = " ".join(f"--model.{option} {value:.2g}" for option, value in options.items() if value)
    since = counted(run.last_step - rollbacks[-1].step, "iteration")
    return replace(
        _healthy(run, analysis, evidence),
        title=f"Healthy after {'a rollback' if len(rollbacks) == 1 else counted(len(rollbacks), 'rollback')}",
        summary=f"It went wrong, was rolled back and recovered: the score rose, and the {since} since show no fault.",
        advice=[f"To spare the lost iterations, start as the last retry did: `{flags}`." if flags else "Nothing."],
    )


def _obstacles(run: Run, analysis: RunAnalysis) -> dict[str, str]:
    """What keeps the run from learning, each with its remedy."""
    if cause := analysis.no_learning.find_cause(least_readings=1):
        return {sentence(cause.evidence): cause.remedy}
    if (share := analysis.end("kl/share")) > 0.5:
        remedy = "Raise the `target` of `AdaptiveKL`." if is_steered(run) else "Lower `--model.kl_coef`."
        return {f"The KL penalty is {share:.0%} of the reward's size.": remedy}
    if abs(analysis.end(KL)) < 0.005:
        return {"The policy has hardly moved from the reference.": scaled_rate(analysis, 10)[0]}
    return {}


def _caveats(analysis: RunAnalysis, faults: Faults) -> list[str]:
    notes = []
    for alarm in sorted(analysis.alarms.values(), key=lambda alarm: alarm.since)[:TOLD_ROLLBACKS]:
        notes.append(f"At iteration {alarm.since:,}, recommended.yaml sees an alarm: {alarm.reason}.")
    if cause := analysis.no_learning_cause:
        notes.append(f"{sentence(cause.evidence)} {cause.remedy}")
    if faults.entropy_left < LOW_ENTROPY:
        lost = 1 - faults.entropy_left
        notes.append(f"Entropy fell by {lost:.0%}. That is usual while a policy grows sure of right answers.")
    if _has_strayed(analysis):
        notes.append("The policy has moved far from the reference. Read its last responses before you trust the score.")
    if not analysis.last_logged(VALIDATION):
        notes.append("No validation has scored this policy, so a hack that keeps its responses varied would not show.")
    return notes


def _has_strayed(analysis: RunAnalysis) -> bool:
    return analysis.end(KL) > FAR_KL and not analysis.is_graded
