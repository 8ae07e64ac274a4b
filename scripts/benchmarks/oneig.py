"""Compare the packed judge with OneIG-Bench's loop, which generates a reply to each question."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, cast

import torch
from transformers import AutoConfig, AutoModelForImageTextToText, AutoTokenizer

from aurora.common.errors import CheckFailed
from aurora.common.files import write_atomically
from aurora.common.hub import download_snapshot
from benchmarks.judge import OFFICIAL_LABEL, make_block_image
from benchmarks.models import fill_random_weights
from benchmarks.timing import OPTIMIZED_LABEL, PartConfig, PartResult, Timing, time_call
from geneval2.benchmarks.oneig import OneIGAlignment, compress_and_resize
from geneval2.judges import JudgeRequest
from geneval2.judges.adapters import ADAPTERS
from geneval2.judges.answer_rules import EXACT_RULE
from geneval2.judges.backends import load_judge, resolve_judge
from geneval2.judges.exact_reply import MAX_REPLY_TOKENS
from geneval2.judges.offload.memory_plan import profile_model
from geneval2.judges.packed.inputs import build_question_tree
from geneval2.judges.packed.judge import PackedJudge
from geneval2.judges.pinned import QWEN2_5_VL_7B
from geneval2.judges.prompt_encoder import PromptEncoder
from geneval2.judges.spec import CONFIG_FILE_PATTERNS

CPU_LAYERS = 2
BASELINE_QUESTION_COUNT = 2  # Every question costs the baseline nearly the same, and about a minute on a slow CPU.
PROCESSOR_FILES = ("chat_template.json", "generation_config.json", "preprocessor_config.json", "tokenizer_config.json")
VOCABULARY_FILES = ("vocab.json", "merges.txt")  # These are identical in Qwen3-VL.
STATE_MAGNITUDE = 300  # Far above what the layers add to a hidden dimension.


@torch.no_grad()
def _restrict_replies(model: Any, tokenizer: Any) -> None:
    """Make every reply Yes or No and then an end token, so that the baseline generates two tokens, as on real weights.

    The embedding of the current token sets one of two hidden dimensions, which selects the next token's candidates.
    """
    transitions = [(["\n"], ["Yes", "No"]), (["Yes", "No"], [tokenizer.eos_token])]
    for dimension, (tokens, next_tokens) in enumerate(transitions):
        model.get_input_embeddings().weight[tokenizer.encode("".join(tokens)), dimension] = STATE_MAGNITUDE
        model.lm_head.weight[tokenizer.encode("".join(next_tokens)), dimension] = 1


def write_random_judge(config: PartConfig, judge_files: Path) -> Path:
    """Write a Qwen2.5-VL with the 7B's widths and few layers, unless it exists, and return its directory."""
    directory = config.work_directory / f"oneig-judge-{'tiny' if config.small else 'wide'}"
    if directory.exists():
        return directory
    model_config = AutoConfig.from_pretrained(judge_files)
    if config.small:
        ADAPTERS[model_config.model_type].shrink_config(model_config)
    else:
        text = model_config.text_config
        text.num_hidden_layers = CPU_LAYERS
        text.layer_types = text.layer_types[:CPU_LAYERS]
        model_config.vision_config.update({"depth": 1, "fullatt_block_indexes": []})  # 28 of its 32 are windowed.
    with torch.device("meta"):
        model = AutoModelForImageTextToText.from_config(model_config, dtype=torch.float32)
    fill_random_weights(model.to_empty(device="cpu"))
    with write_atomically(directory) as temporary_directory:
        temporary_directory.mkdir(exist_ok=True)
        for name in VOCABULARY_FILES:
            shutil.copyfile(config.judge_files / name, temporary_directory / name)
        shutil.copyfile(judge_files / "tokenizer_config.json", temporary_directory / "tokenizer_config.json")
        _restrict_replies(model, AutoTokenizer.from_pretrained(temporary_directory))
        model.save_pretrained(temporary_directory)
        for name in PROCESSOR_FILES:
            shutil.copyfile(judge_files / name, temporary_directory / name)
    return directory


def generate_replies(model: Any, encoder: PromptEncoder, request: JudgeRequest) -> list[str]:
    """Call `generate` once for each question, with the checkpoint's own settings."""
    replies = []
    for atom in request.atoms:
        inputs = encoder.build_inputs(request.image, atom).to(model.device)
        reply = model.generate(**inputs, max_new_tokens=MAX_REPLY_TOKENS)[0, inputs["input_ids"].shape[1] :]
        if len(reply) != 2:
            raise CheckFailed(f"The baseline generated {len(reply)} tokens instead of 2, so its time is unfair.")
        replies.append(encoder.tokenizer.decode(reply, skip_special_tokens=True))
    return replies


def _compute_flop_ratio(judge_files: Path, encoder: PromptEncoder, requests: Sequence[JudgeRequest]) -> float:
    """Return the ratio of FLOPs at the 7B's depth. A shallow model gains more from skipping most of its last MLP."""
    profile = profile_model(judge_files)
    baseline_flops = packed_flops = 0.0
    for image, atoms in requests:
        prefix_length = encoder.count_prefix_tokens(image.size, atoms[0])
        baseline_flops += sum(profile.count_flops(encoder.count_tokens(image, atom), prefix_length) for atom in atoms)
        tree, _ = build_question_tree(encoder, atoms)
        packed_flops += profile.count_flops(prefix_length + len(tree.tokens), prefix_length)
    return baseline_flops / packed_flops


def benchmark_oneig(config: PartConfig) -> PartResult:
    """Time one image of a prompt with the mean number of questions."""
    judge_files = config.oneig_judge_files or download_snapshot(
        QWEN2_5_VL_7B.name, "the judge's config files", CONFIG_FILE_PATTERNS, QWEN2_5_VL_7B.revision
    )
    benchmark = OneIGAlignment()
    questions = [benchmark.build_questions(prompt) for prompt in benchmark.load_prompts(config.oneig_data)]
    mean_count = fmean(map(len, questions))
    atoms = min(questions, key=lambda each: abs(len(each) - mean_count))
    side = config.select_size(128, 1024, 1024)
    image = compress_and_resize(make_block_image(0, side))

    directory = write_random_judge(config, judge_files)
    judge = cast(PackedJudge, load_judge(resolve_judge(str(directory), device=config.device, answer_rule=EXACT_RULE)))
    model, encoder = judge.model, judge.prompt_encoder
    warmup_request = JudgeRequest(make_block_image(1, 56), atoms[:1])
    list(judge.score([warmup_request]))
    generate_replies(model, encoder, warmup_request)

    seconds, [answers] = time_call(lambda: list(judge.score([JudgeRequest(image, atoms)])))
    sample = JudgeRequest(image, atoms[-BASELINE_QUESTION_COUNT:])
    baseline_seconds, replies = time_call(generate_replies, model, encoder, sample)
    packed_replies = [answer.greedy for answer in answers]
    if packed_replies[-len(replies) :] != replies:
        raise CheckFailed(f"`generate` replied {replies}, but the packed judge {packed_replies[-len(replies) :]}.")

    figures = {
        "official": (baseline_seconds / len(replies)) / (seconds / len(atoms)),
        "flop_ratio": _compute_flop_ratio(judge_files, encoder, [JudgeRequest(image, each) for each in questions]),
    }
    timings = [
        Timing(f"Judge 1 image at {side}², {len(atoms)} questions", OPTIMIZED_LABEL, seconds),
        Timing(f"Judge 1 image at {side}², {len(replies)} questions", OFFICIAL_LABEL, baseline_seconds),
    ]
    return PartResult(figures, timings, {"replies": packed_replies})
