"""The packed judge runs several images as one sequence, each followed by a prefix tree of its questions.

A question attends only to its own image and itself, and has the position IDs that it would have if asked alone.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, count
from typing import Any, NamedTuple, override

import numpy as np
import torch

from aurora.common.memory import retry_on_out_of_memory, run_with_batch_backoff, suppress_out_of_memory
from aurora.common.threads import create_device_thread, map_ahead
from geneval2.judges import Answer, Judge, JudgeRequest, ScoredAtom
from geneval2.judges.exact_reply import RepetitionPenalty, stack_token_ids
from geneval2.judges.offload.memory_plan import profile_model
from geneval2.judges.offload.streaming import find_weight_stream
from geneval2.judges.packed.inputs import ImagePacker, PackedImage, PackedQuestion, collate_inputs, count_padded_tokens
from geneval2.judges.packed.tree_model import AttentionLayout, TreeModel
from geneval2.judges.plain import LogitReducer, PlainJudge, list_forward_replies
from geneval2.judges.prompt_encoder import PromptEncoder

SPOT_CHECK_MAX_ATOMS = 8
SPOT_CHECK_MAX_FLOPS = {"cpu": 5e11, "cuda": 1e14}  # A few seconds of work.


class PackedAnswers(NamedTuple):
    request: JudgeRequest | None
    answers: list[Answer | None]  # None where the reply must be generated.


# A batch that is queued on the device. Calling it waits for the batch, and returns each image's answers.
PendingBatch = Callable[[], list[PackedAnswers]]


class PackedJudge(Judge):
    def __init__(
        self,
        model: Any,
        prompt_encoder: PromptEncoder,
        batch_tokens: int,
        batch_size: int | None = None,
        reserve_activation_memory: Callable[[int], None] = lambda token_count: None,
    ) -> None:
        """A batch has at most `batch_size` images and `batch_tokens` tokens.

        `reserve_activation_memory` is called with the token count before each forward pass.
        """
        self.model = model
        self.prompt_encoder = prompt_encoder
        self.batch_tokens = batch_tokens
        self.batch_size = batch_size
        self.reserve_activation_memory = reserve_activation_memory
        self.stream = find_weight_stream(model)
        self.packer = ImagePacker(model, prompt_encoder)
        self.network = TreeModel(model, prompt_encoder.spec.adapter, self.packer.image_processor)
        self.is_asynchronous = model.device.type != "cpu"  # Whether launching a batch returns before it has run.

    @override
    def score(self, requests: Iterable[JudgeRequest]) -> Iterator[list[Answer]]:
        return self.score_prepared(self._prepare_ahead(requests))

    @override
    def score_as_completed(self, requests: Iterable[JudgeRequest]) -> Iterator[dict[int, list[Answer]]]:
        indices = count()
        for batch in self._run_batches(self._prepare_ahead(requests)):
            yield {next(indices): self._complete_answers(packed) for packed in batch}

    @override
    def score_prepared(self, prepared: Iterable[PackedImage]) -> Iterator[list[Answer]]:
        return map(self._complete_answers, chain.from_iterable(self._run_batches(prepared)))

    def _prepare_ahead(self, requests: Iterable[JudgeRequest]) -> Iterator[PackedImage]:
        def count_images_per_batch(image: PackedImage) -> int:
            return min(self.batch_size or self.batch_tokens, self.batch_tokens // len(image.input_ids) + 1)

        return map_ahead(self.prepare_request, requests, count_images_per_batch)

    def _complete_answers(self, packed: PackedAnswers) -> list[Answer]:
        """Generate the replies that the packed pass couldn't decode."""

        def generate_answer(index: int) -> Answer:
            assert packed.request
            plain_judge = PlainJudge(self.model, self.prompt_encoder, self.reserve_activation_memory)
            return plain_judge.generate_answer(packed.request.image, packed.request.atoms[index])

        return [answer or generate_answer(index) for index, answer in enumerate(packed.answers)]

    def _run_batches(self, prepared: Iterable[PackedImage]) -> Iterator[list[PackedAnswers]]:
        """Launch each batch on this thread, while another waits for the previous batch and computes its answers."""
        pending: PendingBatch | None = None
        with create_device_thread(self.model.device) as collector:
            for full_batch in self._form_batches(prepared):
                for batch, launched in run_with_batch_backoff(self._launch_with_eviction, full_batch, len(full_batch)):
                    previous, pending = pending, collector.submit(launched).result
                    if previous:
                        yield previous()
                    is_reduced = len(batch) < len(full_batch)  # Memory ran out, so finish each part before the next.
                    if is_reduced:
                        self.batch_tokens = min(self.batch_tokens, count_padded_tokens(full_batch) // 2)
                    if is_reduced or not self.is_asynchronous:  # A kill during a CPU's next batch would lose these.
                        yield pending()
                        pending = None
            if pending:
                yield pending()

    def _launch_with_eviction(self, batch: Sequence[PackedImage]) -> PendingBatch:
        """If memory runs out, as when another process grows, evict the cached weights before reducing the batch."""
        return retry_on_out_of_memory(
            lambda: self._launch_batch(batch), lambda: self.stream is not None and self.stream.clear_cache()
        )

    @override
    def prepare_request(self, request: JudgeRequest) -> PackedImage:
        return self.packer.pack_request(request)

    @override
    def fits_in_batch(self, prepared: Sequence[PackedImage]) -> bool:
        is_within_batch_size = self.batch_size is None or len(prepared) <= self.batch_size
        return is_within_batch_size and count_padded_tokens(prepared) <= self.batch_tokens

    def _form_batches(self, images: Iterable[PackedImage]) -> Iterator[list[PackedImage]]:
        batch: list[PackedImage] = []
        for image in images:
            if batch and not self.fits_in_batch([*batch, image]):
                yield batch
                batch = []
            batch.append(image)
            if len(batch) == self.batch_size:
                yield batch
                batch = []
        if batch:
            yield batch

    @torch.inference_mode()
    def _launch_batch(self, batch: Sequence[PackedImage]) -> PendingBatch:
        """Queue the forward pass. Only the requested log-probabilities will be copied back from the device."""
        self.reserve_activation_memory(count_padded_tokens(batch))
        device = self.model.device
        encoder = self.prompt_encoder

        tree_offsets = []
        positions: list[int] = []  # Logits are computed only at these positions in the sequence.
        offset = 0
        for image in batch:
            tree_offsets.append(offset + image.prefix_length)
            positions += [tree_offsets[-1] + node for node in image.answer_nodes]
            offset += len(image.input_ids)
        events = dict.fromkeys(event for image in batch for event in image.events)
        reducer = LogitReducer(encoder.vocabulary, list(events), device, self._create_penalty(batch))

        prefix_lengths = [image.prefix_length for image in batch]
        tree_masks = [image.tree_mask for image in batch]
        layout = AttentionLayout.from_trees(prefix_lengths, tree_masks, self.model.dtype, device)
        logits = self.network.compute_logits(
            collate_inputs(batch, device),
            layout,
            torch.tensor(positions, device=device),
            lambda fraction: self.on_progress(fraction * len(batch)),
            [image.pixels for image in batch],
        )
        get_predictions = reducer.reduce_logits(logits, torch.float32)

        def get_answers() -> list[PackedAnswers]:
            by_position = dict(zip(positions, get_predictions(), strict=True))

            def compute_answer(question: PackedQuestion, tree_offset: int) -> Answer | None:
                predictions = {prefix: by_position[tree_offset + node] for prefix, node in question.nodes.items()}
                return encoder.compute_answer(question.logprob_request, predictions)

            return [
                PackedAnswers(image.request, [compute_answer(question, tree_offset) for question in image.questions])
                for image, tree_offset in zip(batch, tree_offsets, strict=True)
            ]

        return get_answers

    def _create_penalty(self, batch: Sequence[PackedImage]) -> RepetitionPenalty | None:
        if not (decoder := self.prompt_encoder.reply_decoder):
            return None
        blocks = [image.preceding_token_ids for image in batch if image.preceding_token_ids is not None]
        return decoder.create_penalty(stack_token_ids(blocks), self.model.device)

    @override
    def run_spot_check(self, scored_atoms: Sequence[ScoredAtom]) -> list[float]:
        """Rescore a few atoms with the plain judge. Skip this if each would stream all the weights again."""
        if self.stream or self.prompt_encoder.reply_decoder:  # Scores of 0 and 1 have no log difference.
            return []
        encoder = self.prompt_encoder
        plain_judge = PlainJudge(self.model, encoder)
        profile = profile_model(encoder.spec.model_directory)
        remaining_flops = SPOT_CHECK_MAX_FLOPS[self.model.device.type]
        stride = math.ceil(len(scored_atoms) / SPOT_CHECK_MAX_ATOMS)
        differences = []
        with suppress_out_of_memory():
            for load_image, atom, answer in scored_atoms[::stride]:
                image = load_image()
                pass_count = len(list_forward_replies(encoder.get_logprob_request(atom)))
                token_count = pass_count * encoder.count_tokens(image, atom)
                remaining_flops -= profile.count_flops(token_count, token_count)
                if remaining_flops < 0:
                    break
                expected = plain_judge.score_atom(image, atom).probability
                if not math.isfinite(expected):
                    break
                logs = np.log(np.maximum([answer.probability, expected], math.ulp(0)))
                differences.append(float(abs(logs[0] - logs[1])))
        return differences
