"""One run of a recipe with a model. Its records are checked before that is loaded."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import transformers

from kernelwright.base.errors import BadInput, KernelwrightError
from kernelwright.base.files import write_atomically
from kernelwright.base.progress import progress
from kernelwright.optimizer.dataset import TEST, TRAIN
from kernelwright.training import config as configs
from kernelwright.training import records
from kernelwright.training.course import Course
from kernelwright.training.evaluation import answers_to, evaluation
from kernelwright.training.folder import RunFolder
from kernelwright.training.policy.model import Policy, tokens_of
from kernelwright.training.records import Chat, Entry, Exercise, Messages, on_side
from kernelwright.training.team import Team

Result = dict[str, Any]
Work = Callable[[Policy], Result]
Kind = TypeVar("Kind", bound=Entry)


class Run:
    def __init__(self, config: configs.WithModel, team: Team, course: Course | None = None) -> None:
        self.config, self.course, self.folder = config, course, RunFolder(config, team)
        name = records.FORECASTS if isinstance(config, configs.Surrogate) else records.CHATS
        self.file = config.data / (records.TASKS if course else name)
        self.tokens = tokens_of(config)

    def finished(self) -> Result:
        transformers.logging.disable_progress_bar()
        work = self._prepared()
        with self.folder.claimed([self.file]):
            if result := self.folder.result():
                progress(f"the run in {self.folder.path} has ended already")
                return result
            try:
                result = work(Policy(self.config, self.folder.team, self.tokens))
            except torch.OutOfMemoryError as error:
                advice = "lower sample_batch or micro_batch, or set recompute or lora_rank"
                raise KernelwrightError(f"the card is out of memory; {advice}") from error
            return self.folder.finish(result)

    def _prepared(self) -> Work:
        match config := self.config:
            case configs.Evaluate():
                return self._evaluating(config)
            case configs.Rejection():
                return self._rejecting(config)
            case configs.Reinforce():
                return self._reinforcing(config)
        return self._imitating(on_side(records.read_chats(self.file), TRAIN, self.file))

    def _fitting(self, entries: Sequence[Kind], prompt: Callable[[Kind], Messages]) -> list[Kind]:
        fitting = [each for each in entries if self.tokens.fits(prompt(each))]
        if entries and not fitting:
            raise BadInput(f"no prompt in {self.file} leaves room for reply_tokens")
        if len(fitting) < len(entries):
            progress(f"{len(entries) - len(fitting)} prompts are too long, and are left out")
        return fitting

    def _exercises(self) -> list[Exercise]:
        course = self.course
        assert course
        read = records.read_exercises(self.file)
        if len(able := [e for e in read if course.grader.can_judge(e.task)]) < len(read):
            progress(f"{len(read) - len(able)} tasks are too large to interpret, and are left out")
        return self._fitting(able, lambda each: course.writing(each.task))

    def _evaluating(self, config: configs.Evaluate) -> Work:
        exercises = on_side(self._exercises(), TEST, self.file, config.tasks)

        def work(policy: Policy) -> Result:
            assert self.course
            answers = answers_to(exercises, config.samples, policy, self.course, self.folder)
            evidence = "measured" if self.course.grader.is_timed else "interpreted"
            return evaluation(exercises, answers) | {"evidence": evidence}

        return work

    def _imitating(self, chats: Sequence[Chat]) -> Work:
        from kernelwright.training.supervised.trainer import fine_tune, lessons_of

        lessons = lessons_of(chats, self.tokens)
        return lambda policy: fine_tune(lessons, policy, self.folder)

    def _rejecting(self, config: configs.Rejection) -> Work:
        from kernelwright.training.supervised.rejection import chats_of

        exercises = on_side(self._exercises(), TRAIN, self.file, config.tasks)

        def work(policy: Policy) -> Result:
            assert self.course
            answers = answers_to(exercises, config.samples, policy, self.course, self.folder)
            if not (chats := chats_of(exercises, answers, self.course, config.keep)):
                raise KernelwrightError("no sample was right; begin with the recipe sft")
            kept = {self.folder.path / records.CHATS: records.lines_of(chats)}
            self.folder.team.first(lambda: write_atomically(kept))
            return self._imitating(chats)(policy) | {"samples": evaluation(exercises, answers)}

        return work

    def _reinforcing(self, config: configs.Reinforce) -> Work:
        from kernelwright.training.reinforce import davinci, library, loop, musacoder, surrogate

        entries: Sequence[Any]
        recipe: Callable[[Policy], loop.Recipe[Any]]
        course = self.course
        if isinstance(config, configs.Surrogate):
            entries = self._fitting(records.read_questions(self.file), lambda each: each.messages)
            recipe = lambda policy: surrogate.Forecasting(config, policy)  # noqa: E731
        elif isinstance(config, configs.DaVinci):
            assert course
            entries, skills = self._exercises(), library.Skills.starting(config)
            recipe = lambda policy: davinci.ThreeRoles(config, policy, course, skills)  # noqa: E731
        else:
            assert course and isinstance(config, configs.MusaCoder)
            entries = self._exercises()
            recipe = lambda policy: musacoder.Verified(config, policy, course)  # noqa: E731
        train = on_side(entries, TRAIN, self.file)
        held_out = on_side(entries, TEST, self.file, config.held_out)
        return lambda policy: loop.Loop[Any](policy, recipe(policy), self.folder).run(
            train, held_out
        )
