"""Evaluate text-to-image models on GenEval 2, OneIG-Bench Alignment and DPG-Bench, and train Aurora.

usage: geneval2 COMMAND [FLAGS]

Evaluation:
  run            Generate, judge, aggregate and report, on one or more benchmarks
  report         Regenerate a stored run's report
  verify         Check which claims of a run directory hold
  compare        Compare runs, prompt by prompt
  table          Rank runs and list them with published results, as LaTeX, Markdown or CSV
  sweep          Rank checkpoints and sampler settings
  curve          Score a training run's checkpoints
  regression     Fail if the scores are worse than a baseline's
  model_card     Update the results in your model card
  judge_check    Test whether a judge separates true from false statements
  audit          Correct a run's scores with a sample of labels, or with a second judge
  fid            Measure FID and CMMD between two image directories

The model:
  prepare        Encode images and captions into training shards
  train          Train or fine-tune Aurora
  sample         Generate images from prompts
  export         Export a checkpoint as a diffusers pipeline
  convert        Convert a release into a training run
  architectures  Train and compare backbones

Rewards:
  serve             Serve Soft-TIFA as a reward, with one judge for many processes
  training_prompts  Write training prompts that are not in the benchmark
  twin_prompts      Write the twin benchmark's prompts

Replacements for the official scripts:
  evaluation          Score images, with the flags and output of evaluation.py
  soft_tifa_analysis  Break a score file down by skill and atomicity

`geneval2 COMMAND --help` lists a command's flags.
"""

import sys
from importlib.machinery import PathFinder, SourceFileLoader
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import ModuleType

COMMANDS_BY_PACKAGE = {
    "evals": (
        *("report", "verify", "compare", "table", "sweep", "curve", "regression", "model_card", "judge_check"),
        *("audit", "fid", "architectures"),
    ),
    "aurora": ("prepare", "train", "sample", "export", "convert"),
    "geneval2": ("serve", "training_prompts", "twin_prompts", "evaluation", "soft_tifa_analysis"),
}
MODULES = {"run": "evals.geneval2"} | {
    command: f"{package}.{command}" for package, commands in COMMANDS_BY_PACKAGE.items() for command in commands
}


def _import_sibling_evals() -> None:
    """Import the `evals` package next to this one. A user's own `evals` directory would otherwise shadow it."""
    spec = PathFinder.find_spec("evals", [str(Path(__file__).parents[1])])
    assert spec and spec.loader
    sys.modules["evals"] = module_from_spec(spec)
    spec.loader.exec_module(sys.modules["evals"])


def _run_as_main(module_name: str) -> None:
    """Execute a module as `__main__`. Unlike runpy, this keeps sys.argv[0], which usage lines show."""
    spec = find_spec(module_name)
    assert spec and isinstance(spec.loader, SourceFileLoader)
    code = spec.loader.get_code(module_name)
    assert code
    module = ModuleType("__main__")
    module.__file__ = spec.origin
    # multiprocessing's workers import the module that this spec names, unless it is a package's `__main__`.
    # With the command's own spec, a DataLoader worker would search for it in a user's `evals` directory.
    module.__spec__ = __spec__
    sys.modules["__main__"] = module
    exec(code, vars(module))


def main() -> None:
    command = sys.argv[1].replace("-", "_") if len(sys.argv) > 1 else ""
    if command not in MODULES:
        is_help = sys.argv[1:2] in (["-h"], ["--help"])
        print(__doc__, file=sys.stdout if is_help else sys.stderr)
        sys.exit(0 if is_help else 2)
    _import_sibling_evals()
    program = "python -m geneval2" if __name__ == "__main__" else "geneval2"
    sys.argv[:2] = [f"{program} {command}"]
    _run_as_main(MODULES[command])


if __name__ == "__main__":
    main()
