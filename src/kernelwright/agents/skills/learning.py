"""What a finished run adds to the library: a new skill, and evidence on one that it used."""

from collections.abc import Sequence
from dataclasses import replace

from kernelwright.agents.chat import PromptTooLong
from kernelwright.agents.ledger import Attempt
from kernelwright.agents.loop import Loop
from kernelwright.agents.parents import fastest
from kernelwright.agents.skills import summaries
from kernelwright.agents.skills.library import Library
from kernelwright.agents.skills.retrieval import are_alike
from kernelwright.agents.skills.shipped import shipped
from kernelwright.agents.skills.skill import Skill
from kernelwright.agents.skills.verification import CLEAR_GAIN, compared, verify
from kernelwright.base.files import digest
from kernelwright.base.progress import progress

SUMMARIES, TEMPERATURE = 8, 1.0
MOST_COMPARED = 4  # each costs three kernels, and the best of many owes more to luck


def _proposals(loop: Loop, first: Attempt, best: Attempt, given: Sequence[Skill]) -> list[Skill]:
    library, sampling = Library(loop.ledger), replace(loop, temperature=TEMPERATURE)
    prompt, found = summaries.question(loop.task, first, best, given), list[Skill]()
    origin = f"Model-written, from a run on {loop.task.name}"
    for number in range(SUMMARIES):
        label = f"summary/{digest(best.id)[:12]}/{number}"
        try:
            reply = sampling.ask("teacher", summaries.TEACHER, prompt, label)
        except PromptTooLong:
            break
        for skill in summaries.skills_in(reply.text, loop.language):
            twin = library.twin(skill)
            is_settled = twin and (twin.name in shipped() or twin.status == "retired")
            if not (is_settled or any(are_alike(skill, each) for each in found)):
                found.append(replace(skill, provenance=origin, attempts=(first.id, best.id)))
        if len(found) >= MOST_COMPARED:
            break
    return found[:MOST_COMPARED]


def _summarized(loop: Loop, attempts: Sequence[Attempt]) -> Skill | None:
    library, start = Library(loop.ledger), attempts[0]
    first = fastest([each for each in attempts if each.round == 1] or [start])
    best = fastest(attempts[1:] or [start])
    if not (first.ms and best.ms and CLEAR_GAIN * best.ms <= min(first.ms, loop.task.best_ms)):
        return None
    known = library.all()
    if any(best.id in each.attempts for each in known):
        return None  # a resumed run has taught this already
    offered = {name for each in attempts if each.round <= best.round for name in each.skills}
    proposals = _proposals(loop, first, best, [each for each in known if each.name in offered])
    # As the first round was written, so that a new skill has to add to what the library had.
    beside, confirmed = [each for each in known if each.name in first.skills], {}
    for proposal in proposals:
        skill = library.twin(proposal) or proposal
        if skill not in beside and (found := compared(loop, skill, start, beside)).is_confirmed:
            confirmed[proposal] = found.with_ms
    if not confirmed:
        progress(f"{loop.task.name}: {len(proposals)} skills were proposed, and none confirmed")
        return None
    return verify(loop, min(confirmed, key=lambda each: confirmed[each]), start, beside)


def _tried_again(loop: Loop, attempts: Sequence[Attempt]) -> Skill | None:
    """The first learned skill that this run was offered, if it comes from another task."""
    learned = {e.name: e for e in Library(loop.ledger).all() if e.name not in shipped()}
    for skill in (learned[name] for each in attempts for name in each.skills if name in learned):
        if any(each.startswith(f"{loop.run}-skills/") for each in skill.attempts):
            return None  # a resumed run has had its turn
        if skill.is_usable and loop.task.id not in (*skill.confirmed_on, *skill.failed_on):
            return verify(loop, skill, attempts[0])
    return None


def learn(loop: Loop, attempts: Sequence[Attempt]) -> list[Skill]:
    """``attempts`` are a run's, with its start first. It returns the skills that changed."""
    if loop.is_study:
        return []
    return [*filter(None, [_tried_again(loop, attempts), _summarized(loop, attempts)])]
