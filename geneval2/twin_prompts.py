"""Write the twin benchmark's prompts, to generate their images elsewhere. Each is on the same line as its original."""

import logging
import sys
from dataclasses import dataclass
from pathlib import Path

from aurora.common.cli import run_command
from geneval2.benchmarks.geneval2 import load_prompts
from geneval2.benchmarks.geneval2.grammar import create_twin_prompts
from geneval2.prompts.files import write_prompts

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Options:
    out: Path
    """The prompt file to write, as JSON Lines in the official schema."""
    benchmark_data: Path | None = None
    """Prompts in the benchmark's grammar. By default $GENEVAL2_DATA, or else the official download."""


def main(options: Options) -> None:
    twins = create_twin_prompts(load_prompts(options.benchmark_data))
    write_prompts(options.out, twins)
    logger.info("Wrote %d twin prompts to %s.", len(twins), options.out)


if __name__ == "__main__":
    sys.exit(run_command(main, Options))
