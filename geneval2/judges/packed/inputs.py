"""The packed judge's inputs. Worker threads prepare each image, so that the device's thread only concatenates them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from aurora.common.errors import CheckFailed
from geneval2.judges import JudgeRequest
from geneval2.judges.answers import LogprobRequest, TokenEvent, Tokens
from geneval2.judges.exact_reply import stack_token_ids
from geneval2.judges.packed.tree_model import TokenTree
from geneval2.judges.prompt_encoder import PromptEncoder
from geneval2.prompts.schema import Atom

MAX_CACHED_PREFIXES = 64


class PackedQuestion(NamedTuple):
    logprob_request: LogprobRequest
    nodes: dict[Tokens, int]  # For each reply prefix, the tree node that predicts the next token.


class Prefix(NamedTuple):
    """The tokens up to the end of an image, which depend only on its size."""

    input_ids: Tensor  # (tokens,)
    position_ids: Tensor  # (axes, tokens + 1). The last is the position at which a question starts.
    image_inputs: dict[str, Tensor]  # The adapter's `image_input_names`.


@dataclass(frozen=True)
class PackedImage:
    pixels: Tensor  # uint8, at the size that the judge takes.
    image_inputs: dict[str, Tensor]
    prefix_length: int  # The number of tokens before the questions.
    input_ids: Tensor  # (tokens,), for the prefix and the tree.
    position_ids: Tensor  # (axes, tokens)
    tree_mask: np.ndarray
    questions: list[PackedQuestion]
    answer_nodes: list[int]  # The tree nodes at which logits are needed, in order.
    events: dict[TokenEvent, None]  # The ordered set of events whose log-probabilities are needed.
    # These two are set only under the exact-reply rule.
    preceding_token_ids: np.ndarray | None  # (answer nodes, tokens), for the repetition penalty.
    request: JudgeRequest | None  # For the rare reply that must be generated.


def count_padded_tokens(batch: Sequence[PackedImage]) -> int:
    """Count the tokens that attention processes, with every prefix and every tree padded to the longest."""
    max_prefix_length = max(image.prefix_length for image in batch)
    max_tree_length = max(len(image.tree_mask) for image in batch)
    return len(batch) * (max_prefix_length + max_tree_length)


def build_question_tree(encoder: PromptEncoder, atoms: Iterable[Atom]) -> tuple[TokenTree, list[PackedQuestion]]:
    """Build a tree of the questions, with each question's reply prefixes below it."""
    tree = TokenTree()
    questions = []
    for atom in atoms:
        last_node = tree.add_sequence(encoder.encode_after_image(atom))
        request = encoder.get_logprob_request(atom)
        nodes = {prefix: tree.add_sequence(prefix, last_node) for prefix in request.prefixes}
        questions.append(PackedQuestion(request, nodes))
    return tree, questions


def compute_position_ids(prefix: Prefix, tree: TokenTree) -> Tensor:
    """Start every question at the position where it would start if it were asked alone."""
    tree_position_ids = prefix.position_ids[:, -1:] + torch.tensor(tree.depths)
    return torch.cat([prefix.position_ids[:, :-1], tree_position_ids], dim=1)


def list_preceding_token_ids(prefix: Prefix, tree: TokenTree, tree_mask: np.ndarray) -> np.ndarray:
    """Return the tokens on the path to each node, with the prefix's. `tree_mask` has a row for each of those nodes."""
    prefix_ids = np.unique(prefix.input_ids.numpy())  # All of an image's tokens have one ID.
    tokens = np.array(tree.tokens)
    return stack_token_ids([np.concatenate([prefix_ids, tokens[is_on_path]])[None] for is_on_path in tree_mask])


class ImagePacker:
    """Prepares requests on any thread. The judge's whole processor runs only on the first image of each size."""

    def __init__(self, model: Any, encoder: PromptEncoder) -> None:
        self.model = model
        self.encoder = encoder
        self.adapter = encoder.spec.adapter
        self.image_processor = encoder.processor.image_processor
        self._prefixes: dict[tuple[int, int], Prefix] = {}  # By image size.

    def pack_request(self, request: JudgeRequest) -> PackedImage:
        prefix = self._prefixes.get(request.image.size) or self._build_prefix(request)
        tree, questions = build_question_tree(self.encoder, request.atoms)
        tree_mask = tree.build_attention_mask()
        answer_nodes = sorted({node for question in questions for node in question.nodes.values()})
        decodes_reply = self.encoder.reply_decoder is not None
        return PackedImage(
            pixels=self.adapter.resize_image(self.image_processor, request.image, prefix.image_inputs),
            image_inputs=prefix.image_inputs,
            prefix_length=len(prefix.input_ids),
            input_ids=torch.cat([prefix.input_ids, torch.tensor(tree.tokens)]),
            position_ids=compute_position_ids(prefix, tree),
            tree_mask=tree_mask,
            questions=questions,
            answer_nodes=answer_nodes,
            events=dict.fromkeys(event for question in questions for event in question.logprob_request.events),
            preceding_token_ids=list_preceding_token_ids(prefix, tree, tree_mask[answer_nodes])
            if decodes_reply
            else None,
            request=request if decodes_reply else None,
        )

    def _build_prefix(self, request: JudgeRequest) -> Prefix:
        """Run the processor, and check that the shortcuts for later images of this size reproduce its output."""
        image, (atom, *_) = request
        inputs = self.encoder.build_inputs(image, atom)
        question = self.encoder.encode_after_image(atom)
        length = inputs["input_ids"].shape[1] - len(question)
        if inputs["input_ids"][0, length:].tolist() != question:
            raise CheckFailed("This judge's chat template can't be split after the image. Use --backend plain.")
        image_inputs = {name: inputs[name] for name in self.adapter.image_input_names if name in inputs}
        pixels = self.adapter.resize_image(self.image_processor, image, image_inputs)
        if not torch.equal(self.adapter.compute_pixel_values(self.image_processor, [pixels]), inputs["pixel_values"]):
            raise CheckFailed(
                f"For an image of {image.width}×{image.height}, the packed judge's pixels differ from those of the "
                "judge's processor. Use --backend plain."
            )
        position_ids = self.adapter.compute_position_ids(self.model, inputs)[:, : length + 1]
        if len(self._prefixes) >= MAX_CACHED_PREFIXES:
            self._prefixes.clear()
        prefix = self._prefixes[image.size] = Prefix(inputs["input_ids"][0, :length], position_ids, image_inputs)
        return prefix


def collate_inputs(batch: Sequence[PackedImage], device: torch.device) -> dict[str, Tensor]:
    """Concatenate everything but the pixels into one sequence, on `device`."""
    position_ids = torch.cat([image.position_ids for image in batch], dim=1)
    inputs = {
        "input_ids": torch.cat([image.input_ids for image in batch])[None],  # (1, tokens)
        "position_ids": position_ids[:, None].squeeze(0),  # (3, 1, tokens) or (1, tokens)
        **{name: torch.cat([image.image_inputs[name] for image in batch]) for name in batch[0].image_inputs},
    }
    return {name: tensor.to(device) for name, tensor in inputs.items()}
