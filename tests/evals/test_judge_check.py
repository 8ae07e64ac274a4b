import json
from pathlib import Path

import pytest

from evals import judge_check
from geneval2.judges import Answer, Judge
from geneval2.judges.backends import PackedBackend
from geneval2.synthetic.probes import make_probes


def test_auroc_counts_ties_as_half():
    assert judge_check.compute_separation([0.9, 0.5], [0.5, 0.1]).auroc == 0.875


def test_random_judge_fails(run_cli, font, tiny_judge):
    status, out, err = run_cli(judge_check, "--judge", tiny_judge, "--scenes", 14)
    assert status == 1 and "AUROC is under 0.8" in err and "not tested" in out


@pytest.mark.parametrize(("flags", "status", "auroc"), [([], 0, 1), (["--blank"], 1, 0.5)])
def test_oracle_judge_passes_unless_images_are_blank(run_cli, font, tiny_judge, monkeypatch, flags, status, auroc):
    truths = {(probe.image.tobytes(), atom) for probe in make_probes(14) for atom in probe.true_atoms}

    class OracleJudge(Judge):
        def score(self, tasks):
            return ([Answer(float((image.tobytes(), a) in truths), "") for a in atoms] for image, atoms in tasks)

    monkeypatch.setattr(PackedBackend, "load_judge", lambda *_: OracleJudge())
    assert run_cli(judge_check, "--judge", tiny_judge, "--scenes", 14, "--out", "out", *flags)[0] == status
    skills = json.loads(Path("out/judge_check.json").read_text())["skills"]
    assert {name: row["auroc"] for name, row in skills.items()} == dict.fromkeys(
        ["object", "attribute", "count", "position"], auroc
    )


def test_no_question_is_both_true_and_false(font):
    assert all(
        probe.true_atoms and probe.false_atoms and not set(probe.true_atoms) & set(probe.false_atoms)
        for probe in make_probes(56)
    )
