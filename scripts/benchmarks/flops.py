"""Closed-form token and FLOP counts for a Qwen3-VL judge of any depth, with and without question packing."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from geneval2.judges import JudgeRequest
from geneval2.judges.packed.tree_model import TokenTree
from geneval2.judges.prompt_encoder import PromptEncoder


class JudgeCost(NamedTuple):
    tokens: int
    flops: int


def _count_vision_flops(config: Any, image_size: int) -> int:
    vision = config.vision_config
    width = vision.hidden_size
    patches = (image_size // vision.patch_size) ** 2
    embedding = 2 * 3 * vision.temporal_patch_size * vision.patch_size**2 * width
    block = 8 * width**2 + 4 * width * vision.intermediate_size + 4 * patches * width
    merger = 2 * width * (4 * width + vision.out_hidden_size)  # It merges four patches.
    return patches * (embedding + vision.depth * block + (1 + len(vision.deepstack_visual_indexes)) * merger)


def compute_judge_cost(
    config: Any, prompt_encoder: PromptEncoder, requests: Sequence[JudgeRequest], packed: bool
) -> JudgeCost:
    """Count the cost of judging square images, excluding padding and attention to masked tokens."""
    text = config.text_config
    tokens = 0
    flops = 0
    attention_width = text.head_dim * text.num_attention_heads
    projections = 4 * text.hidden_size * (attention_width + text.head_dim * text.num_key_value_heads)
    mlp = 6 * text.hidden_size * text.intermediate_size
    for image, atoms in requests:
        prefix_length = prompt_encoder.count_prefix_tokens(image.size, atoms[0])
        for atom_group in [atoms] if packed else [[atom] for atom in atoms]:
            tree = TokenTree()
            for atom in atom_group:
                tree.add_sequence(prompt_encoder.encode_after_image(atom))
            length = prefix_length + len(tree.tokens)
            attention_pairs = prefix_length * (prefix_length + 1) // 2 + sum(
                prefix_length + depth + 1 for depth in tree.depths
            )
            flops += _count_vision_flops(config, image.width) + len(atom_group) * 2 * text.hidden_size * text.vocab_size
            flops += text.num_hidden_layers * (length * (projections + mlp) + 4 * attention_width * attention_pairs)
            flops -= packed * (length - len(atom_group)) * mlp
            tokens += length
    return JudgeCost(tokens, flops)
