"""Stubs for the fixed costs of a command, which would otherwise take most of the suite's time."""

from dataclasses import replace
from functools import partial
from unittest.mock import patch

from matplotlib.figure import Figure

from aurora.training import stages
from evals.reports import plots

_draw_figure = plots._draw_figure
_drawn_plots = set()


def draw_figure(plot, rendered_names=()):
    """Draw a plot into a figure that saves a blank file, unless it is in `rendered_names`. Rendering takes 2 s.

    Drawing still detects data that matplotlib rejects, so it is skipped only for a plot that was drawn before.
    """
    if plot.name in rendered_names:
        return _draw_figure(plot)
    figure = Figure() if repr(plot) in _drawn_plots else _draw_figure(plot)
    _drawn_plots.add(repr(plot))
    figure.savefig = _save_blank
    return figure


def _save_blank(file, metadata, **_):
    file.write(f'<svg xmlns="http://www.w3.org/2000/svg" width="640" height="360"><!--{metadata}--></svg>'.encode())


def stub_plots(*rendered_names):
    """Return a patch under which only the plots with these names are rendered."""
    return patch.object(plots, "_draw_figure", partial(draw_figure, rendered_names=rendered_names))


def shorten_sample_grids():
    """Return a patch under which training samples its grids in 2 steps. The default takes 40% of a smoke run."""
    return patch.object(stages, "GRID_SETTINGS", replace(stages.GRID_SETTINGS, steps=2))


def skip_self_check(model_directory):
    """Return a patch that skips the self-check of one judge, in the configuration that test_self_check.py covers."""
    from geneval2.judges.packed import self_check

    run_self_check = self_check.run_self_check

    def run_unless_covered(spec, encoder):
        configuration = (spec.model_directory, spec.device, spec.dtype, spec.answer_rule, spec.memory_limit_bytes)
        if configuration != (model_directory, "cpu", "float32", "first-token", None):
            run_self_check(spec, encoder)

    return patch.object(self_check, "run_self_check", run_unless_covered)
