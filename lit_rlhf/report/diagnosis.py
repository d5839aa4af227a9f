"""Says in words how a run went."""

from dataclasses import dataclass, replace
from statistics import median

from lit_rlhf.conditions.metric_names import DIVERSITY, ENGINE_KL, ENTROPY, FLAT_GROUPS, KL, KL_COEF, SCORE, VALIDATION
from lit_rlhf.events import Event
from lit_rlhf.history.run import Run
from lit_rlhf.report.course import EDGE, Course
from lit_rlhf.report.faults import FAR_KL, LOW_ENTROPY, MOSTLY_FLAT, Faults
from lit_rlhf.report.findings import Finding, is_steered, more_penalty, movements, scaled_rate
from lit_rlhf.report.words import counted, number

# Iterations after which a flat score means something. A run that is still going gets the benefit of the doubt.
ENOUGH, ENOUGH_WHILE_GOING = 8, 20
TOLD_ROLLBACKS = 3


@dataclass(frozen=True)
class Diagnosis:
    verdict: Finding
    others: list[Finding]  # further faults, often the first one's effects
    notes: list[str]
    kept: Course  # the iterations whose learning the policy holds


def diagnose(run: Run) -> Diagnosis:
    # If a callback ended the run and put back earlier weights, what it ended is what needs explaining.
    course = Course(run.history, [event for event in run.events if event is not run.stop])
    faults = Faults(run, course)
    rollbacks = [event for event in run.events if event.action == "rollback"]
    verdict, *others = faults.find() or [_without_fault(run, course, rollbacks)]

    notes = [_told(event) for event in [*rollbacks[-TOLD_ROLLBACKS:], *filter(None, [run.stop])]]
    if len(rollbacks) > TOLD_ROLLBACKS:
        notes.insert(0, f"The run was rolled back {len(rollbacks):,} times.")
    if verdict.tone == "good":
        notes += _caveats(course, faults)
    return Diagnosis(verdict, others, notes, Course(run.history, run.events) if run.stop else course)


def _without_fault(run: Run, course: Course, rollbacks: list[Event]) -> Finding:
    evidence = movements(course, SCORE, VALIDATION, KL, DIVERSITY, ENTROPY)
    gentler = [*scaled_rate(course, 1 / 3), *more_penalty(run, course)]
    if run.stop and rollbacks and run.stop.callback == rollbacks[-1].callback:
        summary = f"It went wrong again after each of {counted(len(rollbacks), 'rollback')}."
        return Finding("Unstable", summary, evidence, gentler)
    if rollbacks and run.last_step - rollbacks[-1].step < EDGE:
        summary = "Too few iterations have followed the rollback to show that the run recovered."
        return Finding("Rolled back", summary, evidence, [] if run.is_going else gentler, tone="unsure")
    if course.learnt():
        return _recovered(run, course, rollbacks, evidence) if rollbacks else _healthy(run, course, evidence)
    causes = _obstacles(run, course)
    length = counted(course.iterations, "iteration") + (" that were not undone" if rollbacks else "")
    is_stuck = not run.is_going and course.iterations >= 3 and course.stood_still
    if is_stuck or course.iterations >= (ENOUGH_WHILE_GOING if run.is_going else ENOUGH):
        advice = list(causes.values()) or [
            "Run more iterations, or raise `--data.prompts_per_iteration`, so that a small gain shows above the noise.",
            *scaled_rate(course, 3),
        ]
        summary = f"In {length}, the score has not risen by more than noise."
        return Finding("No learning", summary, [*evidence[:3], *causes], advice)
    summary = f"No fault shows in {length}, and no clear gain yet."
    return Finding("Too early to tell", summary, evidence, tone="unsure")


def _healthy(run: Run, course: Course, evidence: list[str]) -> Finding:
    advice = ["Nothing."]
    has_levelled = course.end(VALIDATION) <= course.halfway(VALIDATION)
    if _has_strayed(course) and course.end(KL_COEF) == 0:  # as a hack begins
        advice = more_penalty(run, course)
    elif course.score_rose(since=0.5) and not has_levelled and not run.is_going:
        advice.append("The score still rose in the second half, so a higher `--trainer.max_steps` may add more.")
    if gaps := course.values(ENGINE_KL):
        evidence = [*evidence, f"Sampler and trainer agree: their KL is {number(median(gaps))}."]
    summary = "The score rose by more than noise, and no fault shows."
    return Finding("Healthy", summary, evidence, [" ".join(advice)], tone="good")


def _recovered(run: Run, course: Course, rollbacks: list[Event], evidence: list[str]) -> Finding:
    retry = next((metrics for step, metrics in course.rows if step > rollbacks[-1].step), {})
    options = {"actor_lr": retry.get("actor/lr"), "kl_coef": retry.get(KL_COEF)}
    flags = " ".join(f"--model.{option} {value:.2g}" for option, value in options.items() if value)
    since = counted(run.last_step - rollbacks[-1].step, "iteration")
    return replace(
        _healthy(run, course, evidence),
        title=f"Healthy after {'a rollback' if len(rollbacks) == 1 else counted(len(rollbacks), 'rollback')}",
        summary=f"It went wrong, was rolled back and recovered: the score rose, and the {since} since show no fault.",
        advice=[f"To spare the lost iterations, start as the last retry did: `{flags}`." if flags else "Nothing."],
    )


def _obstacles(run: Run, course: Course) -> dict[str, str]:
    """What keeps the run from learning, each with its remedy."""
    flat, cut, share, kl = map(course.end, (FLAT_GROUPS, "response/truncated", "kl/share", KL))
    has_no_signal = flat >= MOSTLY_FLAT or course.end("reward/std") == 0
    obstacles = {}
    if has_no_signal:
        alike = f"In {flat:.0%} of the groups all responses" if flat >= MOSTLY_FLAT else "All responses"
        obstacles[f"{alike} score alike, which teaches nothing."] = (
            "Try the reward on a few responses with `lit-rlhf score`. If it is right, use prompts that the policy "
            "solves now and then, a reward with partial credit, or a higher `--data.samples_per_prompt`."
        )
    if has_no_signal and cut > 0.5:
        obstacles[f"{cut:.0%} of the responses are cut off."] = "Raise `--data.max_new_tokens`."
    if not has_no_signal and share > 0.5:
        remedy = "Raise the `target` of `AdaptiveKL`." if is_steered(run) else "Lower `--model.kl_coef`."
        obstacles[f"The KL penalty is {share:.0%} of the reward's size."] = remedy
    elif not has_no_signal and abs(kl) < 0.005:
        obstacles["The policy has hardly moved from the reference."] = scaled_rate(course, 10)[0]
    return obstacles


def _caveats(course: Course, faults: Faults) -> list[str]:
    notes = []
    if faults.collapse:
        notes.append(f"From iteration {faults.collapse.since:,} there were signs of a collapse, which passed.")
    if faults.entropy_left < LOW_ENTROPY:
        lost = 1 - faults.entropy_left
        notes.append(f"Entropy fell by {lost:.0%}. That is usual while a policy grows sure of right answers.")
    if _has_strayed(course):
        notes.append("The policy has moved far from the reference. Read its last responses before you trust the score.")
    if not course.last_logged(VALIDATION):
        notes.append("No validation has scored this policy, so a hack that keeps its responses varied would not show.")
    return notes


def _has_strayed(course: Course) -> bool:
    return course.end(KL) > FAR_KL and not course.is_graded


def _told(event: Event) -> str:
    return f"At iteration {event.step:,}, {event.sentence}"
