"""A tiny model with random weights, small data, and stand-ins whose replies are scripted."""

import torch
import transformers
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from kernelwright.agents import prompts
from kernelwright.training import records
from kernelwright.training.course import Course
from kernelwright.training.grading import Grade
from kernelwright.training.policy.model import Policy, Sample, tokens_of
from kernelwright.training.records import Chat, Exercise, Question
from kernelwright.training.team import Team
from tests.agents.support import TRITON_KERNEL, small_task

WRONG_KERNEL = TRITON_KERNEL.replace("value < 0, 0", "value < 0, 1")
TRAIN_PROGRAMS, TEST_PROGRAM = (
    ("a", "b", "c"),
    next(name for name in map(str, range(99)) if Chat(program=name, messages=()).split == "test"),
)
FORECASTS = "[0,0,0,1,0,0,0,0]", "[1,0,0,0,0,0,0,0]"
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def save_model(folder, architecture="llama", **changes):
    """Its tokenizer knows the writer's rules, and has a token for each of two forecasts."""
    tokenizer, bytewise = Tokenizer(models.BPE()), pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.pre_tokenizer, tokenizer.decoder = bytewise, decoders.ByteLevel()
    options = {"initial_alphabet": bytewise.alphabet(), "special_tokens": ["<|start|>", "<|end|>"]}
    trainer = trainers.BpeTrainer(vocab_size=400, show_progress=False, **options)
    tokenizer.train_from_iterator([prompts.rules("triton", 90), TRITON_KERNEL], trainer)
    tokenizer.add_special_tokens(["<|eos|>"])
    tokenizer.add_tokens([" " * spaces + each for each in FORECASTS for spaces in range(24)])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|eos|>", chat_template=TEMPLATE
    ).save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 8}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1}
    sizes |= {"vocab_size": tokenizer.get_vocab_size(), "eos_token_id": 400, "bos_token_id": None}
    config = transformers.AutoConfig.for_model(architecture, **sizes | changes)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return str(folder)


def task_number(number):
    return small_task(key=f"{number:024}", capability=90)


def write_data(folder):
    programs = [*TRAIN_PROGRAMS, TEST_PROGRAM]
    replies = [f"Reply {n}\n```python\ntl.load(x + {n})\n{'y = 1' * n}\n```" for n in range(8)]
    files = {
        records.TASKS: [Exercise(program=p, task=task_number(n)) for n, p in enumerate(programs)],
        records.CHATS: [
            Chat(program="a", messages=[("user", f"Task {n}"), ("assistant", text)], weight=1 + n)
            for n, text in enumerate(replies)
        ],
        records.FORECASTS: [
            Question(program=p, messages=[("user", p)], speedup=1) for p in programs
        ],
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, entries in files.items():
        (folder / name).write_text(records.lines_of(entries))
    return folder


def policy_of(config):
    return Policy(config, Team(config.device), tokens_of(config))


def weights_of(result):
    return load_file(f"{result['model']}/model.safetensors")


class Unjudged:
    """A grader that knows the two kernels by heart."""

    is_timed = False

    def can_judge(self, task):
        return True

    def grades(self, kernels):
        states = {TRITON_KERNEL: "correct", WRONG_KERNEL: "mismatch", None: "no_code"}
        return [Grade(states[source], source=source or "") for _, source in kernels]


class ByFirstLetter(Course):
    """A random model can win here: its reply's start stands for a right kernel or a wrong one."""

    def writing(self, task, skills=(), earlier=None):
        return [("user", f"{task.key[-1]} {len(skills)} {earlier and earlier.state}")]

    def selecting(self, task, skills):
        return [("user", "Select.")]

    def summarizing(self, task, first, best, given):
        return [("user", "Summarize.")]

    def source_in(self, task, reply):
        return TRITON_KERNEL if reply[:1].islower() else WRONG_KERNEL if reply else None


class ScriptedPolicy:
    """By the end of the seed, which names the stage, the replies in order."""

    def __init__(self, **scripts):
        self.scripts, self.asked, self.tokens = scripts, {}, self

    def fits(self, messages):
        return "too long" not in messages[-1][1]

    def sample(self, chats, seed):
        stage = seed.rpartition("/")[2]
        stage = f"turn{stage}" if stage.isdigit() else stage
        self.asked[stage] = [each[-1][1] for each in chats]
        texts = self.scripts.get(stage, [])
        assert len(texts) == len(chats), (stage, len(chats))
        return [Sample([0], [1] * len(text), [0.0] * len(text), text, False) for text in texts]


class ScriptedCourse(Course):
    """The real prompts. A reply is a state, or a speedup and perhaps a coverage."""

    def __init__(self):
        super().__init__(None)

    def grades(self, replies):
        def grade(text):
            if text[0].isalpha():
                return Grade(text, "why", f"# {text}" * (text != "no_code"))
            speedup, _, coverage = text.partition(" ")
            return Grade("correct", "", f"# {text}", 1.0, float(speedup), float(coverage or 1))

        return [grade(text) for _, text in replies]
