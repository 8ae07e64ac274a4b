"""A run on rewritten prompts is marked everywhere, and is compared only with other rewritten scores."""

import json
from pathlib import Path

import pandas as pd
import pytest

from evals import compare, evaluate, geneval2, regression
from evals.card.sections import build_card_sections
from evals.checks.published import check_against_published, find_published
from evals.records.reading import read_run
from evals.reports.blocks import Table
from evals.tables.flags import PublishedFlags
from geneval2 import InputError, SoftTIFA, load_prompts
from geneval2.benchmarks import get_benchmark
from geneval2.prompts.rewrites import read_rewrites
from geneval2.prompts.subsets import PromptSubset
from tests import tiny


@pytest.fixture
def rewrites(prompt_file):
    texts = {prompt.text: f'=A photo; "{prompt.text}", sharp' for prompt in load_prompts(prompt_file)}
    Path("rewrites.json").write_text(json.dumps(texts))
    return texts


@pytest.mark.slow
def test_rewrites_are_judged_on_original_questions(tiny_judge, prompt_file, rewrites):
    images_by_prompt = {}

    def generate_images(prompts, seeds):
        images_by_prompt.update(zip(prompts, map(tiny.make_image, seeds), strict=True))
        return [images_by_prompt[prompt] for prompt in prompts]

    judge = SoftTIFA(tiny_judge, prompt_file)
    run = evaluate(generate_images, judge=judge, rewrites="rewrites.json", out="out")
    direct = judge.score([images_by_prompt[text] for text in rewrites.values()], list(rewrites))
    assert run.scores[0] == [pytest.approx(score.atoms, rel=1e-4) for score in direct]
    assert run.summary["rewritten"] and read_run(Path("out")).rewrites == rewrites
    assert pd.read_csv("out/atoms.csv").rewrite.str.startswith("'=A photo").all()
    assert "=A photo" in Path("out/report.html").read_text()


@pytest.mark.slow
def test_rewritten_run_is_marked_in_comparison_and_gate(run_cli, tiny_flags, rewrites):
    flags = ["--ckpt", "ema0.999", *tiny_flags]
    assert run_cli(geneval2, *flags)[0] == 0
    status, out, _ = run_cli(geneval2, *flags, "--rewrites", "rewrites.json")
    plain, rewritten = sorted(Path("runs").iterdir())
    assert status == 0 and read_run(plain).scores != read_run(rewritten).scores
    status, compared, _ = run_cli(compare, plain, rewritten)
    tables = [part for part in f"{out}\n\n{compared}".split("\n\n") if "---" in part and "Prompt " not in part]
    assert status == 0 and len(tables) == 5 and all("rewritten prompts" in table for table in tables)

    assert "would hide a drop" in run_cli(regression, "--baseline", plain, "--candidate", rewritten)[2]
    Path("rewrites.json").unlink()
    status, out, _ = run_cli(regression, "--baseline", rewritten)
    assert status == 0 and "must not drift" in out and "Now (rewritten prompts)" in out


def test_supplied_images_match_declared_rewrites(run_cli, tiny_judge, prompt_file, rewrites):
    Path("set").mkdir()
    for index, text in enumerate(reversed(rewrites.values())):
        tiny.make_image(index).save(f"set/{index}.png")
        Path(f"set/{index}.txt").write_text(text)
    flags = ["--judge", tiny_judge, "--benchmark-data", prompt_file, "--images", "set", "--out", "out"]
    status, _, error = run_cli(geneval2, *flags)
    assert status == 2 and "--rewrites" in error
    assert run_cli(geneval2, *flags, "--rewrites", "rewrites.json")[0] == 0
    run = read_run(Path("out"))
    assert run.record.rewritten and run.images[0][0].name == "7.png"


def test_rewritten_run_is_compared_only_with_rewritten_rows(make_run, official_prompts):
    plain = make_run("plain", official_prompts, source={"kind": "scores"})
    rewritten = make_run("rewritten", official_prompts, source={"kind": "scores", "rewrites_prompts": True})
    assert check_against_published(plain, find_published(get_benchmark(), "Z-Image")).metrics["gm"].published == 30.6
    check = check_against_published(rewritten, find_published(get_benchmark(), "Z-Image", rewritten=True))
    assert (check.metrics["gm"].published, check.verdict) == (40.4, "inconsistent")
    assert (
        check_against_published(rewritten, find_published(get_benchmark(), "SDXL", rewritten=True)).verdict
        == "not comparable"
    )
    assert (
        find_published(get_benchmark(), "FLUX.1-dev#2").metrics["gm"] == 23.3
        and "am" not in check_against_published(plain, find_published(get_benchmark(), "SD3.5-Large")).metrics
    )

    summaries = {"a": plain.record, "b": rewritten.record}
    published = PublishedFlags().select_published_rows(summaries.values())
    blocks = build_card_sections(summaries, {}, published, "")["headline"]
    first, second = ([row[1] for row in block.rows] for block in blocks if isinstance(block, Table))
    assert "a (measured)" in first and not any("rewritten" in label for label in first)
    assert "b (measured) (rewritten prompts)" in second and all("rewritten" in label for label in second)


@pytest.mark.parametrize(
    "columns", [("prompt", "rewrite"), ("Original Prompt", "Prompt"), ("PROMPT", "revised_prompt")]
)
def test_rewrites_load_from_all_table_formats(prompt_file, rewrites, columns):
    table = pd.DataFrame(list(rewrites.items())[::-1], columns=columns)
    table.to_csv("a.csv")
    table.to_csv("b.tsv", sep="\t", index=False, encoding="utf-16")
    Path("c.csv").write_text("My rewrites\n\n" + table.to_csv(sep=";", index=False), newline="\r\n")
    table.to_json("d.jsonl", orient="records", lines=True)
    table.to_json("e.json", orient="records", indent=2)
    for name in ("a.csv", "b.tsv", "c.csv", "d.jsonl", "e.json"):
        assert read_rewrites(Path(name), PromptSubset(load_prompts(prompt_file))).texts == rewrites


def test_invalid_rewrites_are_rejected(prompt_file, rewrites):
    first, second, *_ = rewrites
    for changed, message in [
        (rewrites | {first: " "}, "no rewrite for 1 prompts"),
        ({f"{text}!": rewrite for text, rewrite in rewrites.items()}, "closest"),
        (rewrites | dict.fromkeys([first, second], "I can't help with that."), "2 prompts the same rewrite"),
        ({text: text for text in rewrites}, "unchanged"),
        (rewrites | {first: ["a", "b"]}, "must each be a string"),
    ]:
        Path("bad.json").write_text(json.dumps(changed))
        with pytest.raises(InputError, match=message):
            read_rewrites(Path("bad.json"), PromptSubset(load_prompts(prompt_file)))
