"""The command-line flags that select a judge."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

import tyro

from aurora.common.errors import InputError
from geneval2.judges.answer_rules import OFFICIAL_JUDGE, OFFICIAL_RULE, AnswerRule
from geneval2.judges.backends import resolve_judge
from geneval2.judges.spec import Dtype, JudgeSpec, ModelBackendName

MODEL_FIELDS = ("judge", "backend", "server", "served_model", "judge_dtype", "judge_memory")  # A function uses none.


@dataclass(frozen=True, kw_only=True)
class JudgeFlags:
    judge: str | None = None
    """The Hub name or directory of a judge to use instead of the default."""
    judge_function: Annotated[str | None, tyro.conf.arg(metavar="MODULE:FUNCTION")] = None
    """Judge with a function from a PIL image and a list of questions to a reply or a probability for each."""
    judge_version: str | None = None
    """A label for --judge-function, which changes whenever its answers may. The default is a checksum of its code."""
    backend: ModelBackendName = "packed"
    """How to run the judge. `packed` is fast and exact. `plain` asks one question per forward pass. `vllm` runs a
    vLLM engine in this process, and `server` sends requests to `geneval2.serve` or `vllm serve`."""
    server: str | None = None
    """For --backend server: its URL, by default http://127.0.0.1:8000. The API key comes from $GENEVAL2_API_KEY or
    $VLLM_API_KEY."""
    served_model: str | None = None
    """For a vLLM server that loaded the judge from a local path: the model's name on that server."""
    answer_rule: AnswerRule | None = None
    """Score the probability of an answer's first token or of all its tokens, or score 1 if the greedy reply equals it.
    The default is the benchmark's rule for its official judge's family, and otherwise whole-answer."""
    judge_dtype: Dtype | None = None
    """The dtype that the judge computes in. The default is the dtype of its weights on a GPU, and float32 on a CPU
    or on a GPU without native bfloat16."""
    judge_memory: Annotated[float | None, tyro.conf.arg(metavar="GB")] = None
    """Limit this process's memory on the judge's device. Weights that don't fit are streamed from disk."""
    batch_size: int | None = None
    """The maximum number of images in a batch, or of requests in flight to a server."""
    device: str | None = None
    """The device: cpu, cuda or cuda:N. The default is CUDA if it is available."""

    def __post_init__(self) -> None:
        if self.batch_size is not None and self.batch_size < 1:
            raise ValueError(f"--batch-size must be at least 1, not {self.batch_size}.")

    def get_default_judge(self) -> str:
        return OFFICIAL_JUDGE

    def resolve_standalone_judge(self) -> JudgeSpec:
        """Resolve the judge of a command that has no generator, so that nothing else uses --device or --batch-size."""
        if self.judge_function and (self.device or self.batch_size):
            raise InputError("--device and --batch-size have no effect with --judge-function. Leave them out.")
        return self.resolve_judge()

    def get_benchmark_rule(self) -> AnswerRule:
        return OFFICIAL_RULE

    def resolve_judge(self) -> JudgeSpec:
        return self.resolve_judge_for(self.get_default_judge(), self.get_benchmark_rule(), self.judge_function)

    def resolve_judge_for(
        self, default_judge: str, benchmark_rule: AnswerRule, function: str | Callable[..., Any] | None
    ) -> JudgeSpec:
        """Resolve the judge with a benchmark's defaults. Unlike --judge-function, `function` may be a callable."""
        if function is None and self.judge_version is not None:
            raise InputError("--judge-version has no effect without --judge-function. Leave it out.")
        for name in MODEL_FIELDS if function is not None else ():
            if getattr(self, name) != getattr(JudgeFlags, name):
                raise InputError(f"--{name.replace('_', '-')} has no effect with --judge-function. Leave it out.")
        return resolve_judge(
            self.judge or default_judge,
            backend=self.backend if function is None else "function",
            function=function,
            version=self.judge_version,
            answer_rule=self.answer_rule,
            benchmark_rule=benchmark_rule,
            dtype=self.judge_dtype,
            device=self.device,
            server=self.server,
            served_model=self.served_model,
            memory=self.judge_memory,
        )
