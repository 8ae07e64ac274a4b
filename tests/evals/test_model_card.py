import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from huggingface_hub import ModelCard

from aurora.common.files import write_json
from aurora.common.records import to_json
from evals import model_card
from evals.card.metadata import CardRun, update_metadata
from evals.card.sections import build_card_sections, find_run_directories
from evals.records.output_directory import lock_output_directory
from evals.reports.blocks import to_markdown
from evals.tables.flags import PublishedFlags
from geneval2.benchmarks import get_benchmark
from geneval2.prompts.files import hash_prompts
from geneval2.synthetic.grammar import generate_prompts
from tests import tiny

PROMPTS = generate_prompts(160)
OPEN = b"<!-- geneval2:headline -->"
CLOSE = b"<!-- /geneval2:headline -->"
OTHER_RESULT = """model-index:
  - name: Mine
    results:
      - task: {type: text-to-image}
        dataset: {type: coco, name: COCO}

        metrics: [{type: fid, value: 9.5}]
"""


@pytest.fixture
def update_card(run_cli, monkeypatch):
    monkeypatch.setattr(get_benchmark(), "prompts_sha256", hash_prompts(PROMPTS))
    Path("results").mkdir()
    return lambda *flags: run_cli(model_card, "--card", "README.md", *flags)


@pytest.mark.slow
def test_only_comparable_runs_are_ranked_or_in_metadata(update_card, make_run):
    run = make_run("results/mine", PROMPTS)
    make_run(
        "results/other-judge",
        PROMPTS,
        [[[0.99] * len(p.atoms) for p in PROMPTS]],
        judge={"name": "small", "official": False},
    )
    assert update_card()[0] == 0
    text = Path("README.md").read_text()
    ranking, rest = text.split("Not comparable, so not ranked")
    assert "| 2 | mine (measured)" in ranking and "| 4 | Qwen-Image (published)" in ranking
    assert "other-judge" not in ranking and "other-judge" in rest
    metrics = {result.metric_type: result.metric_value for result in ModelCard(text).data.eval_results}
    assert len(metrics) == 15 and metrics["soft_tifa_gm"] == round(run.summary["gm"]["value"], 2)

    make_run("results/second", PROMPTS, source={"kind": "images"})
    assert "--model must name" in update_card("--results", "results/second")[2]
    assert "--model must name" in update_card()[2] and update_card("--model", "other-judge")[0] == 2
    assert update_card("--model", "mine")[0] == 0


@pytest.mark.slow
def test_check_detects_stale_files_without_writing(update_card, make_run):
    make_run("results/mine", PROMPTS)
    assert update_card("--check")[0] == 1 and not Path("README.md").exists()
    assert (update_card()[0], update_card("--check")[0]) == (0, 0)
    Path("plots/geneval2-skills.svg").unlink()
    assert (update_card("--check")[0], update_card()[0]) == (1, 0)
    before = Path("README.md").read_bytes()
    make_run("results/mine", PROMPTS, [tiny.make_scores(PROMPTS, seed=1)])
    assert update_card("--check")[0] == 1 and Path("README.md").read_bytes() == before


@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
def test_bytes_outside_markers_are_preserved(update_card, make_run, newline):
    make_run("results/demo", PROMPTS[:8])
    example = b"```\n" + OPEN + b"\n" + CLOSE + b"\n```\n"
    head = (b"\xef\xbb\xbf---\nlicense:   mit # as is\n---\n# Caf\xe9  \n" + example + OPEN).replace(b"\n", newline)
    tail = (CLOSE + b" \n\n\tno final newline").replace(b"\n", newline)
    Path("real.md").write_bytes(head + newline + b"old" + newline + tail)
    Path("README.md").symlink_to("real.md")
    assert (update_card()[0], update_card("--check")[0]) == (0, 0)
    result = Path("real.md").read_bytes()
    assert result.startswith(head) and result.endswith(tail) and b"10.80" in result
    assert result.count(b"\n") == result.count(newline)


@pytest.mark.parametrize("lines", [[b"none"], [OPEN], [CLOSE, OPEN], [OPEN, CLOSE] * 2, [OPEN, b"mine", OPEN, CLOSE]])
def test_broken_markers_change_nothing(update_card, make_run, lines):
    make_run("results/demo", PROMPTS[:8])
    Path("README.md").write_bytes(text := b"\n".join(lines))
    status, _, err = update_card()
    assert status == 2 and OPEN.decode() in err and Path("README.md").read_bytes() == text


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_metadata_keeps_other_keys_and_other_benchmarks(make_run, newline):
    run = CardRun("mine", make_run("mine", PROMPTS).record)
    head, tail = (s.replace("\n", newline) for s in ("---\ntags: [a,  b]\n", "\n# why\nlicense: 'mit'\n---\nBody\n"))
    result = update_metadata(head + OTHER_RESULT.replace("\n", newline) + tail, run)
    assert result.startswith(head) and result.endswith(tail) and update_metadata(result, run) == result
    data = ModelCard(result).data
    assert (data.model_name, data.eval_results[0].metric_value, len(data.eval_results)) == ("Mine", 9.5, 16)


def test_study_directory_is_skipped(make_run):
    make_run("runs/mine", generate_prompts(8))
    with lock_output_directory(Path("runs/study"), kind="study"):
        Path("runs/study/summary.json").write_text("{}")
    assert [directory.name for directory in find_run_directories([Path("runs")], "")] == ["mine"]


def read_card_files():
    return {path: path.read_bytes() for path in [Path("README.md"), *Path("plots").iterdir()]}


def test_missing_and_unfinished_runs_erase_nothing(update_card, make_run):
    make_run("results/mine", PROMPTS)
    make_run("trials/subset", PROMPTS[:8])
    assert update_card()[0] == 0
    before = read_card_files()
    Path("empty").mkdir()
    with lock_output_directory(Path("started/claimed")):
        pass
    Path("copied/no-dotfiles").mkdir(parents=True)
    Path("copied/no-dotfiles/answers.jsonl").touch()
    shutil.copytree("results/mine", "copied/finished")
    shutil.copytree("results/mine", "emptied/finished")
    Path("emptied/mine").mkdir()
    messages = {
        "emptied": "emptied/mine",
        "empty": "empty contains no finished run",
        "results empty": "empty contains no finished run",
        "started": "claimed",
        "results started/claimed": "unfinished",
        "copied": "no-dotfiles",
        "copied/no-dotfiles": "no finished run",
        "trials": "none of these runs is comparable",
    }
    for paths, message in messages.items():
        status, _, err = update_card("--results", *paths.split())
        assert status == 2 and message in err and read_card_files() == before


@pytest.mark.slow
@pytest.mark.parametrize("start", ["new", "copy"])
def test_cards_in_one_directory_have_separate_plots(update_card, run_cli, make_run, start):
    def update_second_card(*flags):
        return run_cli(model_card, "--card", "my card.md", "--results", "second", *flags)[0]

    make_run("results/mine", PROMPTS)
    make_run("second", PROMPTS, [tiny.make_scores(PROMPTS, seed=1)])
    Path("README.md").write_bytes(OPEN + b"\n" + CLOSE)
    Path("blog.md").write_text("![Borrowed](plots/geneval2-headline.png)")
    assert update_card()[0] == 0
    before = read_card_files()
    Path("my card.md").write_bytes(before[Path("README.md")] if start == "copy" else OPEN + b"\n" + CLOSE)
    assert (update_second_card(), update_second_card("--check"), update_card("--check")[0]) == (0, 0, 0)
    assert before.items() < read_card_files().items()
    [link] = re.findall(r"\((plots/.*)\)", Path("my card.md").read_text())
    assert link == "plots/my-card-geneval2-headline.png" and Path(link).exists()
    Path("README.md").unlink()
    assert update_second_card("--check") == 0


def test_utf_16_card_is_rejected(update_card, make_run):
    make_run("results/demo", PROMPTS[:8])
    Path("README.md").write_text((OPEN + b"\n" + CLOSE).decode(), encoding="utf-16")
    assert "Save it as UTF-8" in update_card()[2]


def test_lower_bounds_are_labeled_and_missing_breakdowns_omitted(make_run):
    record = make_run("mine", PROMPTS[:8]).record
    metrics = {metric: value for metric, value in record.metrics.items() if not metric.startswith("skills/")}
    record = replace(record, metrics=metrics, lower_bounds=record.benchmark.list_zero_sensitive_metrics(metrics))
    sections = build_card_sections({"mine": record}, {}, PublishedFlags().select_published_rows([record]), "")
    texts = {name: to_markdown(blocks) for name, blocks in sections.items()}
    assert f"| at least {metrics['gm'].value:.2f} | {metrics['am'].value:.2f} [" in texts["headline"]
    assert "at least" in texts["atomicity"] and "mine" not in texts["skills"]


def change_summary(run, **fields):
    write_json(run.folder / "summary.json", to_json(replace(run.record, **fields)))


def read_metric_names():
    return [result.metric_name for result in ModelCard(Path("README.md").read_text()).data.eval_results or []]


def test_model_flag_accepts_label_or_directory_name(update_card, make_run):
    change_summary(make_run("results/step-9", PROMPTS), name="Aurora v2")
    make_run("results/other", PROMPTS)
    assert update_card("--model", "Aurora v2")[0] == 0 and update_card("--model", "step-9", "--check")[0] == 0
    assert "Aurora v2 (measured)" in Path("README.md").read_text()
    shutil.rmtree("results/step-9")
    Path("results/step-9").mkdir()
    assert "unfinished" in update_card("--model", "other")[2]


@pytest.mark.slow
@pytest.mark.parametrize("judge", [None, replace(tiny.OFFICIAL_RECORD, backend="server", served="judge")])
def test_supplied_scores_keep_their_suffix_in_metadata(update_card, make_run, judge):
    run = make_run("results/mine", PROMPTS)
    supplied = {"provenance": replace(run.provenance, judge=judge), "comparable": False}
    change_summary(run, **supplied)
    assert "--model" in update_card()[2] and not read_metric_names()
    assert update_card("--model", "mine")[0] == 0 and "| 2 | mine (as supplied)" in Path("README.md").read_text()
    assert len(read_metric_names()) == 15 and all(name.endswith("(as supplied)") for name in read_metric_names())

    lower_bounds = run.benchmark.list_zero_sensitive_metrics(run.record.metrics)
    for disqualifier in ({"lower_bounds": lower_bounds}, {"rewritten": True}, {"hard_scores": True}):
        change_summary(run, **supplied, **disqualifier)
        assert update_card("--model", "mine")[0] == 2
    change_summary(run)
    assert update_card()[0] == 0 and "supplied" not in Path("README.md").read_text()
    change_summary(run, **supplied)
    assert update_card("--model", "mine")[0] == 0 and read_metric_names()[0] == "Soft-TIFA GM (as supplied)"


@pytest.mark.slow
@pytest.mark.real_plots
def test_published_rows_appear_except_with_custom_prompts(update_card, make_run):
    make_run("results/mine", PROMPTS)
    Path("user.csv").write_text("model,gm,steps,trained on benchmark\nRival,12.5,8,no\nTuned,90,,yes")
    assert update_card("--published", "none", "--published-file", "user.csv")[0] == 0
    text = Path("README.md").read_text()
    assert "| 2 | Rival (published) | – | 12.5 | – | Published in user.csv. Settings: steps 8 |" in text
    assert "| 1 | Tuned (published) (trained on the benchmark)" in text and "Qwen" not in text
    assert Path("plots/geneval2-headline.pdf").exists()

    Path("README.md").unlink()
    change_summary(make_run("results/mine", PROMPTS[:8]), custom_prompts=True)
    assert update_card()[0] == 0 and "published" not in Path("README.md").read_text()
