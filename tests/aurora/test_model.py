import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer

from aurora import Denoiser, TextEncoder
from aurora.networks.layers import apply_rope, build_rope_table, compute_attention
from aurora.networks.tokenizer import BOS, EOS, PAD, tokenize_prompts
from tests import tiny

TOKENIZER = Tokenizer.from_str(tiny.build_tokenizer().to_str())


def test_parameter_counts_match_model_card():
    with torch.device("meta"):
        counts = [sum(parameter.numel() for parameter in model.parameters()) for model in (Denoiser(), TextEncoder())]
    assert counts == [100_600_448, 44_937_728]


def test_zero_initialization_matches_model_card():
    parts = ("cross.out", "conv", "mod_table", "skip_gates")
    zeroed = [
        value for name, value in Denoiser(tiny.CONFIG.denoiser).named_parameters() if any(p in name for p in parts)
    ]
    assert len(zeroed) == 3 * 4 + 1 and not any(value.any() for value in zeroed)


def test_grouped_attention_matches_torch():
    q = torch.randn(2, 8, 5, 4)
    k = torch.randn(2, 2, 7, 4)
    v = torch.randn(2, 2, 7, 4)
    mask = torch.arange(7) < torch.tensor([[3], [7]])
    expected = F.scaled_dot_product_attention(q, k, v, mask[:, None, None], enable_gqa=True)
    torch.testing.assert_close(compute_attention(q, k, v, mask), expected.transpose(1, 2).flatten(2))


def test_rope_rotates_interleaved_pairs_by_row_then_column():
    x = torch.randn(1, 8)
    rotated = torch.view_as_complex(x.view(1, 4, 2)) * torch.exp(1j * torch.tensor([2, 0.02, 3, 0.03]))
    rope = build_rope_table(torch.tensor([2]), torch.tensor([3]), head_dim=8)
    torch.testing.assert_close(apply_rope(x, rope), torch.view_as_real(rotated).flatten(1))


def test_long_skips_connect_symmetric_blocks():
    denoiser = tiny.build_model().denoiser
    inputs = []
    outputs = []
    for block in denoiser.blocks:
        block.register_forward_hook(lambda _, args, out: inputs.append(args[0]) or outputs.append(out))
    denoiser(torch.randn(1, 8, 4, 4), torch.rand(1), denoiser.encode_context(torch.randn(1, 3, 16)))
    torch.testing.assert_close(inputs[1], outputs[0])
    torch.testing.assert_close(inputs[2], outputs[1] + denoiser.skip_gates[1] * outputs[1])
    torch.testing.assert_close(inputs[3], outputs[2] + denoiser.skip_gates[0] * outputs[0])


@given(st.text(st.characters(categories=["L", "N", "P", "S"]), min_size=1, max_size=8))
def test_tokenizer_round_trips(text):
    ids, _ = tokenize_prompts(TOKENIZER, [f"  {text} \n\t Red "], 192)
    assert TOKENIZER.decode(ids[0].tolist()) == f" {text} Red"


@pytest.mark.parametrize("prompt", ["cat " * 500, "<pad><eos>" * 100])
def test_long_prompt_is_truncated_without_special_tokens(prompt):
    ids, mask = tokenize_prompts(TOKENIZER, [prompt, ""], 192)
    assert mask.sum(1).tolist() == [192, 2]
    assert (ids[0, 0], ids[0, -1]) == (BOS, EOS) and ids[0, 1:-1].min() > 5
    assert ids[1, :3].tolist() == [BOS, EOS, PAD]


def test_masked_token_head_is_tied_to_the_embedding():
    encoder = tiny.build_model().text_encoder
    encoder.compute_token_logits(torch.randn(1, 16))[0, 7].backward()
    assert encoder.token_embedding.weight.grad.any(1).nonzero().flatten().tolist() == [7]
