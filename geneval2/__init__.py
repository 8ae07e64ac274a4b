"""GenEval 2 as a library: prompts, images, the Soft-TIFA protocol, judges, metrics and statistics."""

from aurora.common.errors import CheckFailed, InputError, RetryableError
from geneval2.benchmarks.geneval2 import load_prompts
from geneval2.prompts.schema import Atom, Prompt
from geneval2.soft_tifa import ImageScore, SoftTIFA

__all__ = ["Atom", "CheckFailed", "ImageScore", "InputError", "Prompt", "RetryableError", "SoftTIFA", "load_prompts"]
