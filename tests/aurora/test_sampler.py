import math

import pytest
import torch
import torch.nn.functional as F

from aurora.common.errors import InputError
from aurora.networks.tokenizer import tokenize_prompts
from aurora.sampling.settings import SamplerSettings
from aurora.sampling.solver import Velocities, build_time_grid, generate_seeded_noise, integrate_field, sample_latents
from tests import tiny

PROMPTS = ["a cat", "seven striped pigs to the left of two red cars, and a dog", ""]
SHAPE = tiny.CONFIG.denoiser.latent_shape


@torch.no_grad()
def sample_reference(model, prompt, z, settings):
    """Sample one image, with the text padded to full length and two full passes at every step."""
    ids, _ = tokenize_prompts(tiny.build_tokenizer(), [prompt], 40)
    ids = F.pad(ids, (0, 40 - ids.shape[1]))
    u = torch.linspace(1, 0, settings.steps + 1)
    times = settings.shift * u / (1 + (settings.shift - 1) * u)
    for t, t_next in zip(times, times[1:], strict=False):
        v = model.denoiser(z, t[None], model.denoiser.encode_context(model.text_encoder(ids, ids != 0), ids != 0))
        null = model.denoiser(z, t[None], model.denoiser.encode_context(model.text_encoder.null_prompt[None]))
        z = z + (t_next - t) * (null + settings.cfg * (v - null) if t > settings.guidance_off_below else v)
    return z


@pytest.mark.slow
@pytest.mark.parametrize("settings", [SamplerSettings(), SamplerSettings(5, 1, 3), SamplerSettings(4, 7, 1, 0.6)])
def test_sampler_matches_reference_loop(settings):
    model = tiny.build_model()
    noise = generate_seeded_noise(PROMPTS, [0, 1, 2], SHAPE)
    expected = torch.cat([sample_reference(model, p, z[None], settings) for p, z in zip(PROMPTS, noise, strict=True)])
    result = sample_latents(model, *tokenize_prompts(tiny.build_tokenizer(), PROMPTS, 40), noise, settings)
    torch.testing.assert_close(result, expected, atol=1e-4, rtol=1e-4)


def test_sampler_projects_text_once_and_skips_unguided_branch():
    model = tiny.build_model()
    batch_sizes = []
    text_shapes = []
    model.denoiser.register_forward_pre_hook(lambda _, args: batch_sizes.append(len(args[0])))
    model.denoiser.blocks[0].cross.kv.register_forward_pre_hook(lambda _, args: text_shapes.append(args[0].shape[:2]))
    ids, mask = tokenize_prompts(tiny.build_tokenizer(), ["a cat"] * 3, 40)
    sample_latents(model, ids, mask, torch.randn(3, *SHAPE), SamplerSettings())
    assert batch_sizes == [6] * 49 + [3]
    assert text_shapes == [(3, ids.shape[1]), (1, 40)] and ids.shape[1] < 8


@pytest.mark.parametrize(("solver", "order"), [("euler", 1), ("multistep", 2)])
def test_solver_converges_at_its_order(solver, order):
    mean = 2.0
    std = 0.5
    noise = torch.linspace(-2, 2, 9, dtype=torch.float64)

    def evaluate_field(z, t):
        return Velocities((t - (1 - t) * std**2) / (t**2 + (1 - t) ** 2 * std**2) * (z - (1 - t) * mean) - mean)

    results = [integrate_field(evaluate_field, noise, SamplerSettings(steps, solver=solver)) for steps in (4000, 8000)]
    coarse, fine = ((result - (mean + std * noise)).abs().max() for result in results)
    assert fine < 2e-3 and coarse / fine == pytest.approx(2**order, rel=0.02)


@pytest.mark.parametrize("solver", ["euler", "multistep"])
def test_guidance_is_integrated_down_to_the_cutoff(solver):
    settings = SamplerSettings(steps=1000, guidance_off_below=0.3, solver=solver)

    def evaluate_field(z, t):
        return Velocities(torch.ones(1), torch.zeros(1) if t > settings.guidance_off_below else None)

    assert integrate_field(evaluate_field, torch.zeros(1), settings).item() == pytest.approx(-(4 * 0.7 + 0.3), abs=0.01)


def test_time_grid_is_shifted_toward_noise():
    assert build_time_grid(2, 1.5) == pytest.approx([1, 0.6, 0])


def test_noise_depends_on_seed_and_prompt_alone():
    batched = generate_seeded_noise(["a", "b", "a"], [0, 0, 1], SHAPE)
    torch.manual_seed(5)
    assert torch.equal(batched[1], generate_seeded_noise(["b"], [0], SHAPE)[0])
    assert len({float(noise.sum()) for noise in batched}) == 3
    assert float(batched[0, 0, 0, 0]) == pytest.approx(1.90466041)  # Cached images depend on this value.


@pytest.mark.parametrize(
    "change", [{"steps": 0}, {"cfg": math.nan}, {"shift": 0}, {"guidance_off_below": 2}, {"solver": "heun"}]
)
def test_invalid_settings_are_rejected(change):
    with pytest.raises(InputError, match=next(iter(change))):
        SamplerSettings(**change)
