"""A gate for CI: rerun a baseline's own prompts, seeds and settings, and fail if the scores got worse or drifted."""

import logging
import math
import sys
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, cast

from aurora.common.cli import run_command
from aurora.common.distributed import DistributedContext, get_rank, init_distributed
from aurora.common.errors import CheckFailed, InputError
from aurora.common.user_code import is_user_function
from evals.records.output_directory import REWRITES_FILE
from evals.run.flags import TrainingRun, create_source_config, validate_order_seed, validate_unused_flags
from evals.run.job import Job
from evals.sources import ImageSource
from evals.sources.registry import SOURCES, create_sources
from geneval2.judges.backends import resolve_judge
from geneval2.judges.cache import CachedJudge
from geneval2.judges.flags import JudgeFlags
from geneval2.judges.spec import Dtype, JudgeRecord, JudgeSpec
from geneval2.prompts.rewrites import read_rewrites
from geneval2.prompts.subsets import PromptSubset

if TYPE_CHECKING:
    from evals.checks.gate import GateMode, MarginDecision
    from evals.records.run import Run

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class RerunFlags:
    run: TrainingRun = None
    """The training run to test, at its last step. By default, the baseline's own checkpoint."""
    ckpt: str | None = None
    """The weights to test. By default, those with the baseline's name."""
    step: int | None = None
    """The training step to test."""
    vae: str | None = None
    """The decoder to test. By default, the baseline's."""
    pipeline: str | None = None
    """For a baseline of a pipeline: the one to test. By default, the same one."""
    revision: str | None = None
    """That pipeline's Hub commit, tag or branch. By default, the one that the baseline recorded."""
    lora: str | None = None
    """The adapter to test, or none. By default, the baseline's."""
    lora_scale: float | None = None
    """The adapter's strength. By default, the baseline's."""
    generator: str | None = None
    """For a baseline of a function: the one to test, as package.module:function. By default, the same one."""
    generator_version: str | None = None
    """A label for that function's weights. With the same label, a rerun of --max-drop reuses its images."""
    allow_refusals: bool = False
    """Score a prompt 0 if that function returns None for its image. This is on if the baseline has refusals."""
    trust_remote_code: bool = False
    """For a baseline of a pipeline with custom code: allow it to run."""
    rewrites: Path | None = None
    """For a baseline of rewritten prompts: the rewrites to test. By default, the baseline's own."""
    trust_rewrites: bool = False
    """Accept --rewrites that don't name their prompts' objects."""
    server: str | None = None
    """For a baseline that a server judged: the server's current URL."""
    served_model: str | None = None
    """The judge's name on that server, if the server loaded it from a local path."""
    judge: str | None = None
    """The current directory or Hub name of the baseline's judge, if it has moved."""
    judge_function: str | None = None
    """For a baseline that a function judged: its current package.module:function. By default, the same one."""
    judge_version: str | None = None
    """That function's label. By default, the baseline's label if it had one, or else a checksum of the current code."""
    judge_memory: float | None = None
    """Cap this process's memory on the judge's device, in GB."""
    device: str | None = None
    """The device: cpu, cuda or cuda:N. The default is CUDA if it is available."""
    update: bool = False
    """Replace the baseline with this rerun, whatever the result, and even if the judge has changed."""
    allow_missing: bool = False
    """With --update, omit black images from the new baseline. This is on if the baseline already omits images."""
    out: Path = Path("runs/regression")
    """The parent directory of reruns. Only a rerun with --max-drop resumes, if its candidate and code are the same."""


@dataclass(frozen=True, kw_only=True)
class Options(RerunFlags):
    baseline: Path
    """A run directory. Its summary, score lists and benchmark.jsonl are enough."""
    candidate: Path | None = None
    """Test this finished run, from any source, instead of running the baseline's model again."""
    max_drop: float | None = None
    """The smallest drop that should fail, in points. The gate stops as soon as it can distinguish it from no drop."""
    metric: str | None = None
    """The only metric that --max-drop tests. By default, all headline metrics. One alone may need fewer images."""
    order_seed: int | None = None
    """Repeat the random order of the prompts in an earlier test with --max-drop."""
    json: Path | None = None
    """Also write the verdict, the scores and their differences to this JSON file."""


def validate_flags(options: Options) -> None:
    if options.max_drop is not None and not 0 < options.max_drop < math.inf:
        raise InputError(f"--max-drop must be above 0 points, not {options.max_drop}.")
    if options.metric and options.max_drop is None:
        raise InputError("--metric has no effect without --max-drop.")
    if options.order_seed is not None and (options.max_drop is None or options.candidate or options.update):
        raise InputError("--order-seed needs --max-drop, and has no effect with --candidate or --update.")
    if options.allow_missing and not options.update:
        raise InputError("--allow-missing needs --update. The gate always allows as many as the baseline omits.")
    validate_order_seed(options.order_seed)
    for field in fields(RerunFlags):
        if options.candidate and getattr(options, field.name) != field.default:
            raise InputError(f"--{field.name.replace('_', '-')} has no effect with --candidate. Leave it out.")


def read_candidate(directory: Path, baseline: "Run") -> "Run":
    from evals.checks.gate import validate_no_advantage, validate_prompt_count
    from evals.checks.pairing import validate_pairable
    from evals.checks.shared_prompts import restrict_to_shared_prompts
    from evals.records.reading import read_run
    from evals.run.gating import count_omitted_images

    candidate = read_run(directory)
    if directory.samefile(baseline.folder):
        raise InputError("The candidate is the baseline's own directory, so the gate could never fail.")
    validate_no_advantage(baseline.provenance, candidate.provenance)
    if set(baseline.prompts) < set(candidate.prompts):  # --allow-missing may have removed the others.
        _, candidate = restrict_to_shared_prompts([baseline, candidate])
    validate_pairable(baseline, candidate)
    if count_omitted_images(candidate, baseline.prompts) > count_omitted_images(baseline, baseline.prompts):
        raise InputError("On the baseline's prompts, the candidate omits more images, which could hide a drop.")
    validate_prompt_count(baseline)
    return candidate


def create_candidate_source(options: Options, baseline: "Run", device: str) -> ImageSource:
    """Create the baseline's model with the baseline's settings, except for what the flags replace."""
    record = baseline.provenance.source
    [kind] = (kind for kind, source_kind in SOURCES.items() if record.kind in source_kind.record_kinds)
    restore = SOURCES[kind].restore
    if restore is None:
        raise InputError(
            f"The baseline's {kind} were supplied, so it can't be rerun. Name a run to test with --candidate."
        )
    try:
        validate_unused_flags(options, kind, allowed=["trust_remote_code"])
    except InputError as error:
        raise InputError(f"The baseline was made with --{kind}. {error}") from None
    allow_refusals = options.allow_refusals or bool(baseline.record.refused)
    config = create_source_config(options, kind=kind, device=device, allow_refusals=allow_refusals)
    return create_sources([restore(config, record)])[0]


def resolve_function_judge(options: Options, record: JudgeRecord, device: str) -> JudgeSpec:
    # A baseline is untrusted data, so it may name the user's own function, but not a library's.
    if not (options.judge_function or is_user_function(record.name)):
        raise InputError(f"The baseline was judged by the function {record.name!r}. Name it with --judge-function.")
    # A checksum is computed again, so that an edited function is never taken for the baseline's.
    flags = JudgeFlags(
        judge_function=options.judge_function or record.name,
        judge_version=options.judge_version or record.version_label,
        answer_rule=record.answer_rule,
        device=device,
        # These are passed only to be rejected.
        judge=options.judge,
        judge_memory=options.judge_memory,
        server=options.server,
        served_model=options.served_model,
    )
    return flags.resolve_judge()


def create_baseline_judge(options: Options, baseline: "Run", distributed: DistributedContext) -> CachedJudge:
    record = baseline.provenance.judge
    assert record, "A run of a model always has a judge."
    if record.backend == "function":
        return CachedJudge(resolve_function_judge(options, record, distributed.device_name), rank=distributed.rank)
    if options.judge_function or options.judge_version:
        raise InputError(f"The baseline was judged by {record.name}. Leave out --judge-function and --judge-version.")
    # The official judge is the same everywhere, so the Hub's replaces a local copy that this machine lacks.
    uses_hub = baseline.benchmark.is_official_judge(record) and not Path(record.name).is_dir()
    spec = resolve_judge(
        options.judge or (baseline.benchmark.official_judge if uses_hub else record.name),
        backend=record.backend,
        answer_rule=record.answer_rule,
        dtype=None if record.is_unverified or record.is_function else cast(Dtype, record.dtype),
        device=distributed.device_name,
        server=options.server,
        served_model=options.served_model,
        revision=None if options.judge or options.update else record.revision,
        memory=options.judge_memory,
    )
    return CachedJudge(spec, rank=distributed.rank)


def create_rerun_job(options: Options, baseline: "Run", device: str) -> Job:
    from evals.run.gating import count_omitted_images

    rewrites = None
    if baseline.provenance.rewrites:
        path = options.rewrites or baseline.folder / REWRITES_FILE
        rewrites = read_rewrites(path, PromptSubset(baseline.prompts), options.trust_rewrites or not options.rewrites)
    elif options.rewrites:
        raise InputError("The baseline used the original prompts, so --rewrites would hide a drop. Leave it out.")
    missing_count = baseline.provenance.missing_image_count
    return Job(
        create_candidate_source(options, baseline, device),
        baseline.prompts,
        options.out,
        baseline.seeds,
        baseline.benchmark,
        custom_prompts=baseline.record.custom_prompts,
        rewrites=rewrites,
        trained_on_benchmark=baseline.provenance.trained_on_benchmark,
        # Without --update, `rerun_baseline` fails the gate if the rerun omits more images than the baseline.
        allow_missing=options.allow_missing or missing_count > 0 or not options.update,
        omitted_prompt_count=(missing_count - count_omitted_images(baseline, baseline.prompts)) // len(baseline.seeds),
    )


def report_decision(
    options: Options, baseline: "Run", run: "Run", mode: "GateMode", margin: "MarginDecision | None"
) -> str | None:
    """Print the report and write any --json. Return the reason if the gate didn't pass."""
    from evals.checks.gate import create_margin_tests, decide_complete, decide_gate
    from evals.checks.gate_result import write_result
    from evals.reports import gate_report
    from evals.reports.blocks import to_markdown
    from geneval2.scores.sequential import SequentialTestResult

    hint = "" if options.candidate else " If the change is intended, rerun with --update."
    if options.max_drop:
        margin = margin or decide_complete(
            create_margin_tests(baseline, options.max_drop, options.metric), baseline, run
        )
        print(to_markdown(gate_report.build_margin_report(baseline, run, margin)))
        verdict = margin.result
        dropped = " and ".join(map(baseline.benchmark.get_label, margin.list_metrics(SequentialTestResult.FAILED)))
        failure = f"{dropped} dropped.{hint}" if verdict == SequentialTestResult.FAILED else None
        if verdict == SequentialTestResult.UNDECIDED:
            failure = f"The gate is undecided. {gate_report.explain_undecided(baseline, run, margin)}"
    else:
        decision = decide_gate(baseline, run, mode)
        print(to_markdown(gate_report.build_gate_report(baseline, run, decision)))
        failure = f"{', '.join(decision.failures)}.{hint}" if decision.failures else None
        verdict = SequentialTestResult.FAILED if failure else SequentialTestResult.PASSED
    if options.json:
        write_result(options.json, verdict, (baseline, run))
    return failure


def main(options: Options) -> None:
    from evals.checks.gate import MIN_PROMPTS, GateMode, create_margin_tests
    from evals.checks.gate_result import remove_previous_result, write_result
    from evals.checks.shared_prompts import restrict_to_shared_prompts
    from evals.records.reading import read_run
    from evals.reports.gate_report import describe_detectable_effect
    from evals.run.gating import rerun_baseline, update_baseline
    from geneval2.scores.sequential import SequentialTestResult

    if options.json and get_rank() == 0:
        remove_previous_result(options.json)
    validate_flags(options)
    baseline = read_run(options.baseline)
    tests = create_margin_tests(baseline, options.max_drop, options.metric) if options.max_drop else {}
    if options.candidate:
        run, mode, margin = read_candidate(options.candidate, baseline), GateMode.DROP, None
    else:
        with init_distributed(options.device) as distributed:
            job = create_rerun_job(options, baseline, distributed.device_name)
            judge = create_baseline_judge(options, baseline, distributed)
            order_seed = options.order_seed
            try:
                run, mode, margin = rerun_baseline(baseline, job, tests, order_seed, options.update, judge, distributed)
            except CheckFailed:
                if options.json and distributed.is_rank_zero:
                    write_result(options.json, SequentialTestResult.FAILED, None)
                raise
        if not distributed.is_rank_zero:
            return

    # An update drops the prompts whose images are all black, so the baseline is compared on the others.
    paired_baseline = restrict_to_shared_prompts([baseline, run])[0] if options.update else baseline
    failure = report_decision(options, paired_baseline, run, mode, margin)
    if options.update:
        update_baseline(baseline, run)
        effect = describe_detectable_effect(run) if len(run.prompts) >= MIN_PROMPTS else ""
        logger.info(f"Updated {baseline.folder}. {effect}")
    elif failure:
        raise CheckFailed(failure)


if __name__ == "__main__":
    sys.exit(run_command(main, Options))
