import csv
import io
import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from aurora.common.errors import InputError
from aurora.common.files import write_json
from aurora.common.records import to_json
from evals import geneval2, table
from evals.checks.published import find_published
from evals.checks.published_files import read_published
from evals.reports.blocks import Plot, Series
from evals.reports.latex import _SYMBOLS, escape_latex
from evals.reports.output import is_plot_current, save_plot
from geneval2.benchmarks import get_benchmark
from geneval2.prompts.files import hash_prompts
from geneval2.synthetic.grammar import generate_prompts
from tests.evals.pdf import compile_latex, extract_pdf_text

BENCHMARK = get_benchmark()
PROMPTS = generate_prompts(160)
# Each name, and its expected text in the PDF if that differs.
SPECIAL_NAMES = {
    r"a_b & 5% $x$ #1 {c} ~d ^e \f": None,
    "[1cm] first": None,
    "*starred": None,
    "(l) <b> | c": None,
    r"\end{tabular}\undefined": None,
    "a--b ,,c ?`": None,
    'say "hi"': "say “hi”",
    "Café Größe ø": None,
    "PixArt-α 2×": None,
    "go 🚀 模": "go [U+1F680] [U+6A21]",
    "two\n\nlines\x00end": "two lines end",
}
USER_ROWS = "Model,GM,AM,Object,Steps,Rewritten,Source\nOurs-1,22.8,70.10,90,28,no,Our paper\nOurs-2,30,,,,yes,\n"


@pytest.fixture
def write_summary(make_run, monkeypatch):
    """A function that writes a directory with only a summary.json. By default, its run is comparable."""
    monkeypatch.setattr(BENCHMARK, "prompts_sha256", hash_prompts(PROMPTS))
    record = make_run("made", PROMPTS).record

    def write_directory(directory, supplied=False, **fields):
        if supplied:
            fields = {"provenance": replace(record.provenance, judge=None), "comparable": False} | fields
        write_json(Path(directory, "summary.json"), to_json(replace(record, **fields)))
        return directory

    write_directory.record = record
    return write_directory


@pytest.fixture
def read_table(run_cli):
    def run_table(*flags):
        status, out, err = run_cli(table, *flags, "--format", "csv")
        assert status == 0, err
        return pd.read_csv(io.StringIO(out))

    return run_table


def test_latex_renders_special_characters_in_names(run_cli, write_summary):
    runs = [write_summary(f"run{index}", name=name) for index, name in enumerate(SPECIAL_NAMES)]
    Path("user.json").write_text(json.dumps([{"model": "[own]", "gm": 5, "source": "50% of a_b & c"}]))
    status, _, err = run_cli(table, *runs, "--skills", "--published-file", "user.json", "--out", "t.tex")
    assert status == 0 and "U+1F680" in err
    text = compile_latex(r"\input{t}")
    for name, expected_text in SPECIAL_NAMES.items():
        assert (expected_text or name) in text
    gm = write_summary.record.metrics["gm"]
    assert f"{gm.value:.2f}" in text and f"[{gm.low:.1f}, {gm.high:.1f}]" in text
    assert "[own]" in text and "50% of a_b & c" in " ".join(text.split())
    assert "starred" in compile_latex(r"\input{t}", preamble="")  # LaTeX's default encoding has fewer characters.


def test_escaped_characters_compile_in_the_default_encoding():
    characters = [*map(chr, range(0x400)), *_SYMBOLS, "\udc80"]
    compile_latex("\n\n".join(escape_latex(f"a{character}b") for character in characters), preamble="")


@given(st.text())
def test_escaped_text_is_one_ascii_line_without_latex_syntax(text):
    escaped = escape_latex(text)
    unescaped = re.sub(r"\\.", "", escaped)
    assert escaped.isascii() and escaped.isprintable() and not set(unescaped) & set("&%$#_^~")
    assert unescaped.count("{") == unescaped.count("}")


def test_latex_shows_qualifiers_and_source_notes(run_cli, write_summary):
    runs = [
        write_summary("low", lower_bounds=BENCHMARK.list_zero_sensitive_metrics(write_summary.record.metrics)),
        write_summary("given", supplied=True),
        write_summary("long", rewritten=True, refused=3),
    ]
    flags = ["--published", "SD3.5-Medium", "SD3.5-Medium + Flow-CPS", "--skills", "--atomicity", "--format", "latex"]
    text = compile_latex(run_cli(table, *runs, *flags)[1])
    order = ["Original", "given (as supplied)", "17.6", "12.4", "Rewritten", "long (rewritten prompts, 3 refused)"]
    order += [
        "22.0",
        "Trained on",
        "74.8",
        "Not comparable",
        f"≥{write_summary.record.metrics['gm'].value:.2f}",
        "lower bound",
    ]
    assert re.search(".*".join(map(re.escape, order)), " ".join(text.split()).replace("≥ ", "≥"))

    latex = run_cli(table, "--published", "SD3.5-Medium", "--format", "latex")[1]
    notes = dict(re.findall(r"(?m)^\\textsuperscript\{(\w+)\}(.*)", latex))
    first, second = (" ".join(map(notes.get, pair)) for pair in re.findall(r"\\,(\w+),(\w+)\}", latex))
    assert "PE-OPSD" in first and "cfg 4.5" in first and "Flow-DPPO" in second and "cfg 1.0" in second


def test_all_published_rows_fit_on_a_page(run_cli, write_summary):
    latex = run_cli(table, write_summary("mine"), "--published", "all", "--skills", "--format", "latex")[1]
    assert "92.6" in compile_latex(latex)


def test_only_comparable_runs_are_ranked_within_groups(read_table, write_summary):
    other_judge = replace(write_summary.record.provenance.judge, quantized=True)
    runs = [
        write_summary("plain", name="Mine"),
        write_summary("long", rewritten=True),
        write_summary("given", supplied=True),
        write_summary("hard", supplied=True, hard_scores=True),
        write_summary(
            "low", supplied=True, lower_bounds=BENCHMARK.list_zero_sensitive_metrics(write_summary.record.metrics)
        ),
        write_summary(
            "small", comparable=False, provenance=replace(write_summary.record.provenance, judge=other_judge)
        ),
    ]
    rows = read_table(*runs, "plain/../plain", "--published", "all")
    measured = rows[rows.origin != "published"].set_index("model")
    assert set(measured.index[measured.ranked]) == {"Mine", "given", "long"}
    assert set(measured.index[measured.origin == "as supplied"]) == {"given", "hard", "low"}
    assert measured.gm_is_lower_bound["low"] and pd.isna(measured.gm_low["low"])
    assert len(rows) == len(runs) + len(BENCHMARK.load_published_results())
    for _, group in rows[rows.ranked].groupby("group"):
        assert group.gm.is_monotonic_decreasing
        assert group.rewritten.nunique() == group.trained_on_benchmark.nunique() == 1


def test_published_rows_follow_the_flags_and_the_runs_prompts(read_table, run_cli, write_summary):
    plain, long, custom = (
        write_summary("plain"),
        write_summary("long", rewritten=True),
        write_summary("custom", custom_prompts=True),
    )
    assert {"AuroraIMG2-100M", "FLUX.1-dev"} < set(read_table(plain).model) and not read_table(plain).rewritten.any()
    assert read_table(long).rewritten.all() and len(read_table(long)) > 1
    assert list(read_table(plain, "--published", "none").model) == ["plain"] and list(read_table(custom).model) == [
        "custom"
    ]
    assert list(read_table("--published", "flux.1 dev").gm) == [23.3, 21.1]
    assert list(read_table("--published", "FLUX.1-dev#2", "FLUX.1-dev#2").gm) == [23.3]
    for flags, message in [
        ([custom, "--published", "all"], "your own prompts"),
        ([plain, "--published", "nobody"], "There are"),
        (["--published", "none"], "no rows"),
        (["absent"], "not a finished run"),
        ([plain, "--out", "plain/summary.json"], "overwritten"),
    ]:
        status, out, err = run_cli(table, *flags)
        assert (status, out) == (2, "") and message in err


def test_csv_preserves_number_and_text_types(run_cli, write_summary):
    names = ["=1+1", " @sum(1)", "-x", "1.10", 'é,"b"\n=c']
    runs = [write_summary(f"run{index}", name=name) for index, name in enumerate(names)]
    assert run_cli(table, *runs, "--skills", "--published", "none", "--out", "t.csv")[0] == 0
    assert Path("t.csv").read_bytes().startswith(b"\xef\xbb\xbf")
    rows = list(csv.DictReader(Path("t.csv").read_text("utf-8-sig").splitlines(), quoting=csv.QUOTE_NONNUMERIC))
    assert [row["model"] for row in rows] == ["'=1+1", "'@sum(1)", "'-x", "'1.10", 'é,"b" =c']
    assert rows[0]["skill_count_low"] == pytest.approx(write_summary.record.metrics["skills/count"].low, abs=1e-4)


@pytest.mark.slow
def test_markdown_is_escaped_and_needs_no_torch(write_summary):
    code = "import sys; from evals import table; table.main(table.Options(runs=(table.Path('a'),), no_intervals=True))"
    write_summary(
        "a", name="x|<b>", comparable=False
    )  # The new process knows that these prompts are not the official ones.
    process = subprocess.run([sys.executable, "-c", f"{code}; assert 'torch' not in sys.modules"], capture_output=True)
    assert (
        process.returncode == 0
        and rf"| x\|&lt;b&gt; (measured) | {write_summary.record.metrics['gm'].value:.2f} |" in process.stdout.decode()
    )


def test_published_file_formats_are_equivalent():
    Path("a.csv").write_text(USER_ROWS.replace("yes,", "yes,B"))
    first, second = expected = read_published(BENCHMARK, [Path("a.csv")])
    assert (first.metrics, first.settings) == ({"gm": 22.8, "am": 70.1, "skills/object": 90}, {"steps": 28})
    assert (first.decimals, first.rewritten, second.metrics, second.rewritten) == (2, False, {"gm": 30}, True)
    european = Path("a.csv").read_text().replace(",", ";").replace(".", ",").replace("22,8", "22,8 %")
    european = european.replace(";90;", ";9E+01;").replace("Our paper", "Our\xa0paper")
    Path("b.csv").write_text(f"Results\n\n{european.replace('GM', 'Soft-TIFA GM (%)')}", "utf-16", newline="\r\n")
    nested = {"name": "Ours-1", "gm": 22.8, "am": 70.1, "skills": {"Object": 90}, "settings": {"steps": 28}}
    other = {"model": "Ours-2", "gm": 30, "skills": None, "rewritten": True, "source": "B"}
    Path("c.json").write_text(json.dumps([nested | {"decimals": 2, "source": "Our paper"}, other]))
    assert read_published(BENCHMARK, [Path("b.csv")]) == read_published(BENCHMARK, [Path("c.json")]) == expected


def test_csv_round_trips_as_a_published_file(run_cli):
    assert run_cli(table, "--published", "all", "--skills", "--atomicity", "--out", "all.csv")[0] == 0

    def list_fields(models):
        return sorted(
            (sorted(m.metrics.items()), m.name, m.rewriter or "", m.trained_on_benchmark, m.settings) for m in models
        )

    assert list_fields(read_published(BENCHMARK, [Path("all.csv")])) == list_fields(BENCHMARK.load_published_results())


@pytest.mark.parametrize(
    "text, message",
    [
        ("model,gm\n", "no rows"),
        ("model,am\na,50", "has no gm"),
        ("model,gm,am\na,0.228,0.701", "fraction"),
        ("model,gm,object\na,22.8,0.9", "fraction"),
        ("model,gm\na,228", "0 to 100"),
        ("model,gm\na,22.8 ± 1", "one non-negative number"),
        ("model,gm,am\na,70,22", "swapped"),
        ("model,gm,rewriten\na,22,yes", "Rename it to rewritten"),
        ("model,gm,rewritten\na,22,maybe", "yes or no"),
        ("model,gm,ranked\na,22,FALSE", "isn't comparable"),
        ("model,gm,rewritten,rewriter\na,22,no,GPT", "names a rewriter"),
        ('model,gm,width\na,22,"1,024"', "whole number"),
    ],
)
def test_invalid_published_rows_are_rejected(text, message):
    Path("rows.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read_published(BENCHMARK, [Path("rows.csv")])


def test_published_file_works_in_tables_and_against(read_table, run_cli, prompt_file, make_run):
    Path("user.csv").write_text(USER_ROWS + "FLUX.1-dev,19.5\n")
    rows = read_table("--published", "none", "--published-file", "user.csv")
    assert list(zip(rows.model, rows.rewritten, strict=True)) == [
        ("Ours-1", False),
        ("FLUX.1-dev", False),
        ("Ours-2", True),
    ]
    user_results = read_published(BENCHMARK, [Path("user.csv")])
    results = [find_published(BENCHMARK, name, user_results=user_results) for name in ("FLUX.1-dev", "FLUX.1-dev#2")]
    assert [result.metrics["gm"] for result in results] == [19.5, 21.1]

    make_run("scored", generate_prompts(8))
    flags = ["--scores", "scored/score_lists.json", "--benchmark-data", prompt_file, "--published-file", "user.csv"]
    assert run_cli(geneval2, *flags)[0] == 2
    assert run_cli(geneval2, *flags, "--against", "ours 1", "--out", "out")[0] == 0
    check = json.loads(Path("out/summary.json").read_text())["against"]
    assert (check["source"], check["gm"]["published"]) == ("Our paper", 22.8)


@pytest.mark.slow
@pytest.mark.real_plots
def test_plot_pdf_is_deterministic_and_embeds_text():
    plot = Plot("p", "Soft-TIFA by skill", "bars", "Score (%)", ["count", "$x$ 🚀"], [Series("Café", [1.0, 2.0])])
    save_plot(plot, Path("a"))
    save_plot(plot, Path("b"))
    data = Path("a/p.pdf").read_bytes()
    assert data == Path("b/p.pdf").read_bytes() and b"CreationDate" not in data
    assert b"/FontFile2" in data and b"/Type3" not in data
    assert is_plot_current(plot, Path("a"))
    save_plot(replace(plot, title="Another"), Path("b"))
    shutil.copy("b/p.pdf", "a")
    assert not is_plot_current(plot, Path("a"))
    assert all(text in extract_pdf_text("a/p.pdf") for text in ("Another", "count", "$x$", "Café"))
