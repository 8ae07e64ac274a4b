"""Compiling LaTeX, and reading the text of a PDF."""

import re
import shutil
import subprocess
import unicodedata
from pathlib import Path

from tests.conftest import require_resource


def extract_pdf_text(path):
    require_resource(shutil.which("pdftotext"), "pdftotext, from Poppler")
    text = subprocess.run(["pdftotext", "-layout", path, "-"], capture_output=True, text=True, check=True).stdout
    return re.sub(" +", " ", unicodedata.normalize("NFKC", text))


def compile_latex(body, preamble=r"\usepackage[T1]{fontenc}\usepackage{lmodern}"):
    require_resource(shutil.which("pdflatex"), "pdflatex, with booktabs and lmodern")
    start = rf"\documentclass{{article}}\usepackage{{booktabs,graphicx}}{preamble}\begin{{document}}"
    Path("paper.tex").write_text(f"{start}\n{body}\n\\end{{document}}")
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "-no-shell-escape", "paper.tex"]
    process = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert process.returncode == 0, process.stdout[-1500:]
    assert not re.search("Overfull|too large|Missing character", Path("paper.log").read_text(errors="replace"))
    return extract_pdf_text("paper.pdf")
