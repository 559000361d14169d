"""Fine-tunes on the assistant's turns of chats, with TRL's trainer and a loss of our own."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import datasets
import torch
import transformers
import trl
from torch import Tensor

from kernelwright.base.errors import BadInput, KernelwrightError
from kernelwright.base.files import writing_to
from kernelwright.base.progress import progress
from kernelwright.base.target import resolve_device
from kernelwright.training.config import Sft
from kernelwright.training.folder import CHECKPOINTS, RunFolder
from kernelwright.training.logs import Logs
from kernelwright.training.policy.model import Policy
from kernelwright.training.policy.tokens import Tokens
from kernelwright.training.records import Chat
from kernelwright.training.supervised.cuset import marks_of, shaping

_IS_RENAMED = "activation_checkpointing" in trl.SFTConfig.__dataclass_fields__
_RECOMPUTING = "activation_checkpointing" if _IS_RENAMED else "gradient_checkpointing"


class Lesson(NamedTuple):
    prompt: list[int]
    reply: list[int]
    marks: list[int]
    weight: float


def lessons_of(chats: Sequence[Chat], tokens: Tokens) -> list[Lesson]:
    """One for each of the assistant's turns. A cut kernel would teach to stop short, so none is."""
    lessons, most = [], tokens.most
    for chat in chats:
        for turn, (role, text) in enumerate(chat.messages):
            if role == "assistant":
                try:
                    prompt, (reply, spans) = tokens.prompt(chat.messages[:turn]), tokens.reply(text)
                except BadInput as error:
                    raise BadInput(f"{chat.where}: {error}") from error
                marks = marks_of(tokens.as_text(text), spans, chat.language)
                lessons.append(Lesson(prompt, reply, marks, chat.weight))
    fitting = [each for each in lessons if len(each.prompt) + len(each.reply) <= most]
    if not fitting:
        raise BadInput(f"every chat has more than {most} tokens")
    if len(fitting) < len(lessons):
        progress(f"{len(lessons) - len(fitting)} turns have over {most} tokens, and are left out")
    return fitting


class _Trainer(trl.SFTTrainer):  # type: ignore[misc]
    """The loss is a weighted mean over the optimizer's whole batch.

    A weight depends on its own forward pass, so gradients are summed and divided only at the end.
    """

    def __init__(self, policy: Policy, lessons: Sequence[Lesson], logs: Logs, **given: Any) -> None:
        self.policy, self.lessons, self.logs = policy, lessons, logs
        self.seen: dict[str, list[float]] = defaultdict(list)
        super().__init__(
            policy.model,
            processing_class=policy.tokens.tokenizer,
            train_dataset=datasets.Dataset.from_dict({"number": range(len(lessons))}),
            data_collator=lambda rows: {"numbers": torch.tensor([row["number"] for row in rows])},
            **given,
        )
        self.remove_callback(transformers.PrinterCallback)

    def _send_telemetry(self) -> None:
        """TRL would report each run to its makers."""

    def compute_loss(self, model: Any, inputs: dict[str, Tensor], **_: Any) -> Tensor:
        config, lessons = self.policy.config, [self.lessons[n] for n in inputs["numbers"].tolist()]
        assert isinstance(config, Sft)
        found, losses = self.policy.log_probs([each[:2] for each in lessons], model), []
        for lesson, log_probs in zip(lessons, found, strict=True):
            mask, share, regions = shaping(log_probs, lesson.marks, config.confidence)
            counted = log_probs[mask] if config.mask else log_probs
            weight = lesson.weight * (1 + config.region_weight * share)
            losses.append(-weight * counted.mean())
            figures = {"loss": losses[-1].item(), "plain_loss": -log_probs.mean().item()}
            figures |= {
                "masked": 1 - len(counted) / len(mask),
                "regions": regions,
                "weight": weight,
            }
            for name, value in figures.items():
                self.seen[name].append(value)
        return torch.stack(losses).sum()

    def training_step(self, model: Any, inputs: dict[str, Tensor], *_: Any, **__: Any) -> Tensor:
        model.train()
        self.accelerator.backward(loss := self.compute_loss(model, inputs))
        if self.accelerator.sync_gradients:
            self._finish_batch(model)
        return loss.detach()

    def _finish_batch(self, model: Any) -> None:
        team, step = self.policy.team, self.state.global_step + 1
        parts = team.divided(lambda _: [dict(self.seen)], ())
        seen = {name: [value for part in parts for value in part[name]] for name in self.seen}
        self.seen.clear()
        if not math.isfinite(loss := sum(seen["loss"]) / (total := sum(seen["weight"]))):
            raise KernelwrightError(f"the loss is not finite at step {step}; lower learning_rate")
        # The processes' gradients have been averaged.
        scale = team.size * self.accelerator.gradient_accumulation_steps / total
        for gradient in (each.grad for each in model.parameters() if each.grad is not None):
            gradient.mul_(scale)
        figures = {name: statistics.mean(values) for name, values in seen.items()} | {"loss": loss}
        figures |= {"least_weight": min(seen["weight"]), "most_weight": max(seen["weight"])}
        self.logs.add(step, figures | {"learning_rate": self.lr_scheduler.get_last_lr()[0]})
        progress(f"step {step} of {self.state.max_steps}: loss {loss:.4f}")


class _Sealing(transformers.TrainerCallback):  # type: ignore[misc]
    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder

    def on_step_end(self, _: Any, state: Any, control: Any, **__: Any) -> None:
        # From a checkpoint of the last step, the trainer would take one more.
        control.should_save &= state.global_step < state.max_steps

    def on_save(self, _: Any, state: Any, *__: Any, **___: Any) -> None:
        self.folder.team.divided(lambda _: [], ())  # each process has written its random state
        self.folder.team.first(lambda: self.folder.seal(state.global_step))


def _arguments(config: Sft, policy: Policy, folder: RunFolder) -> Any:
    size = policy.team.size
    micro = min(config.micro_batch, max(config.batch // size, 1))
    if config.batch % (micro * size):
        raise BadInput(f"batch must be a multiple of micro_batch ({micro}) times {size} processes")
    arguments = trl.SFTConfig(
        output_dir=str(folder.path / CHECKPOINTS),
        per_device_train_batch_size=micro,
        gradient_accumulation_steps=config.batch // (micro * size),
        num_train_epochs=config.epochs,
        max_steps=config.steps or -1,
        learning_rate=config.learning_rate,
        warmup_steps=min(config.warmup, math.nextafter(1, 0)),  # from 1 on, it would be a count
        weight_decay=config.weight_decay,
        max_grad_norm=config.most_gradient,
        seed=config.seed,
        save_steps=config.save_every,
        use_cpu=policy.device.type == "cpu",
        bf16=False,  # the policy has its own autocast
        ddp_find_unused_parameters=False,
        dataset_kwargs={"skip_prepare_dataset": True},
        remove_unused_columns=False,
        dataloader_pin_memory=False,
        disable_tqdm=True,
        logging_strategy="no",
        report_to="none",
        **{_RECOMPUTING: False},  # the policy has seen to it
    )
    if resolve_device(str(arguments.device)) != policy.device:
        raise BadInput(f"TRL trains on {arguments.device}; choose a card by CUDA_VISIBLE_DEVICES")
    arguments._n_gpu = min(arguments.n_gpu, 1)  # or one process would spread over all cards
    return arguments


def fine_tune(lessons: Sequence[Lesson], policy: Policy, folder: RunFolder) -> dict[str, Any]:
    config, latest = policy.config, folder.latest()
    assert isinstance(config, Sft)
    with Logs(folder, latest) as logs:
        given = {"args": _arguments(config, policy, folder), "callbacks": [_Sealing(folder)]}
        trainer = _Trainer(policy, lessons, logs, **given)
        if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
            raise BadInput("each process needs a whole model, so launch without DeepSpeed and FSDP")
        with writing_to(folder.path):
            trainer.train(resume_from_checkpoint=latest and str(latest))
    steps = trainer.state.global_step
    return {"turns": len(lessons), "steps": steps, "model": folder.publish(policy.save)}
