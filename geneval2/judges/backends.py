"""The backends that run a model, and the registry of all backends.

A backend imports torch and transformers only when it validates atoms or loads its `Judge`. So `--help`, and a rerun
whose answers are all cached, start quickly.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import astuple, replace
from functools import cached_property
from importlib.util import find_spec
from statistics import fmean
from typing import TYPE_CHECKING, Any, override

from PIL import Image

from aurora.common.devices import choose_device, get_device_name, resolve_device
from aurora.common.errors import InputError
from aurora.common.hashing import CacheKey, get_library_versions, hash_json
from aurora.common.logs import format_duration
from geneval2.judges import Judge, answer_rules
from geneval2.judges.adapters import format_packed_families
from geneval2.judges.answer_rules import OFFICIAL_JUDGE, OFFICIAL_RULE
from geneval2.judges.backend_base import (
    DEVICE_FIELD,
    SERVER_FIELD,
    VERSION_FIELD,
    BackgroundLoad,
    JudgeBackend,
    PlannedImage,
)
from geneval2.judges.function import FunctionBackend
from geneval2.judges.model_files import add_checksum, download_judge_weights, read_judge_spec
from geneval2.judges.spec import WEIGHT_FILE_PATTERN, BackendName, JudgeSettings, JudgeSpec
from geneval2.prompts.schema import Atom

if TYPE_CHECKING:
    from geneval2.judges.offload.memory_plan import MemoryPlan
    from geneval2.judges.prompt_encoder import PromptEncoder

DEFAULT_IMAGE_SIDES = (256, 1024)  # The time is estimated for these while the image size is unknown.
ESTIMATE_SAMPLE_SIZE = 16


class LocalBackend(JudgeBackend):
    """The base of the backends that load the model's files on this machine."""

    engine_name: str | None = None  # The inference engine that loads the weights, unless transformers does.
    libraries: tuple[str, ...] = ("torch", "transformers")  # Their versions are part of the cache key.

    @classmethod
    @override
    def resolve_spec(cls, settings: JudgeSettings) -> JudgeSpec:
        if settings.server or settings.served_model:
            raise InputError("--server and --served-model have no effect without --backend server.")
        if not cls.engine_name:  # An engine computes in another process, so this one needs no CUDA context.
            choose_device(settings.device)  # This raises if the GPU can't run a kernel.
        spec = read_judge_spec(settings)
        backend = cls(spec)
        backend.validate_model()
        if spec.revision:  # The model is on the Hub.
            if not any(spec.model_directory.glob(WEIGHT_FILE_PATTERN)):
                backend.plan_memory()  # This raises if the model won't fit, which avoids the download.
            download_judge_weights(spec)
        spec.list_weight_files()  # This raises if any are missing.
        return add_checksum(spec)

    def validate_model(self) -> None:
        """Raise InputError if this backend doesn't support the model's family or settings."""

    def plan_memory(self) -> "MemoryPlan":
        from geneval2.judges.offload.memory_plan import plan_memory

        return plan_memory(self.spec, self.engine_name)

    @override
    def get_cache_key_fields(self) -> CacheKey:
        return {
            **super().get_cache_key_fields(),
            DEVICE_FIELD: self.spec.device.partition(":")[0],
            SERVER_FIELD: None,
            VERSION_FIELD: answer_rules.JUDGE_VERSION,
            **get_library_versions(*self.libraries),
        }

    @cached_property
    def prompt_encoder(self) -> "PromptEncoder":
        """The judge's encoder. The first access runs the preflight checks, so nothing loads or scores without them."""
        import torch

        with torch.random.fork_rng([]):  # Building a model would advance the caller's random generator.
            return self._run_preflight_checks()

    def _run_preflight_checks(self) -> "PromptEncoder":
        from geneval2.judges.offload.loading import validate_weight_files
        from geneval2.judges.prompt_encoder import PromptEncoder

        encoder = PromptEncoder(self.spec)
        validate_weight_files(self.spec)
        self.plan_memory()
        return encoder

    @override
    def validate_atoms(self, atoms: Iterable[Atom]) -> None:
        self.prompt_encoder.validate_atoms(atoms)

    @override
    def describe_run(self, images: Sequence[PlannedImage]) -> str:
        spec = self.spec
        plan = self.plan_memory()
        sample = images[:: math.ceil(len(images) / ESTIMATE_SAMPLE_SIZE)]
        estimates = {}
        for side in DEFAULT_IMAGE_SIDES:
            seconds = fmean(self._estimate_seconds(plan, size or (side, side), atoms) for size, atoms in sample)
            estimates[side] = format_duration(seconds * len(images))
        estimate = estimates[DEFAULT_IMAGE_SIDES[0]]
        if not all(image.size for image in images):
            estimate = ", or ".join(f"{duration} at {side}²" for side, duration in estimates.items())
        mode = "streamed from disk" if plan.streamed else "held in memory"
        return (
            f"Judge: {spec.name} on {get_device_name(spec.device)} in {spec.dtype}, {spec.backend}, {mode}. "
            f"{len(images):,} images will take {estimate}."
        )

    def _estimate_seconds(self, plan: "MemoryPlan", size: tuple[int, int], atoms: Sequence[Atom]) -> float:
        """Estimate the time for one image whose questions share its tokens, in a full batch."""
        from geneval2.judges.packed.inputs import build_question_tree

        prefix_length = self.prompt_encoder.count_prefix_tokens(size, atoms[0])
        tree, _ = build_question_tree(self.prompt_encoder, atoms)
        token_count = prefix_length + len(tree.tokens)
        return plan.estimate_seconds(token_count, prefix_length, pass_count=token_count / plan.get_batch_tokens())


class PackedBackend(LocalBackend):
    @override
    def validate_model(self) -> None:
        if not self.spec.adapter.supports_packing:
            raise InputError(
                f"--backend packed supports {format_packed_families()}, but {self.spec.name} belongs to "
                f"{self.spec.adapter.label}. Use --backend plain."
            )

    @override
    def _run_preflight_checks(self) -> "PromptEncoder":
        from geneval2.judges.packed.self_check import run_self_check

        encoder = super()._run_preflight_checks()
        run_self_check(self.spec, encoder)
        return encoder

    @override
    def load_judge(self, batch_size: int | None = None) -> Judge:
        from geneval2.judges.offload.loading import load_model
        from geneval2.judges.packed.judge import PackedJudge
        from geneval2.judges.plain import PlainJudge

        encoder = self.prompt_encoder
        model, batch_tokens, reserve_activation_memory = load_model(self.spec)
        if self.spec.quantization:  # compressed-tensors unpacks its weights in the first ordinary forward pass.
            PlainJudge(model, encoder).score_atom(Image.new("RGB", (256, 256)), Atom("Is the image black?", "Yes"))
        return PackedJudge(model, encoder, batch_tokens, batch_size, reserve_activation_memory)

    @override
    def prepare_background_load(self, batch_size: int | None = None) -> BackgroundLoad | None:
        from geneval2.judges.offload.loading import prepare_resident_model
        from geneval2.judges.packed.judge import PackedJudge

        if self.spec.memory_limit_bytes or self.spec.quantization or self.spec.has_peft_adapter:
            return None
        encoder = self.prompt_encoder
        plan = self.plan_memory()
        if plan.streamed:
            return None
        batch_tokens = plan.get_batch_tokens()
        read_weights = prepare_resident_model(self.spec)

        def load_in_background() -> Callable[[], Judge]:
            assign_weights = read_weights()
            return lambda: PackedJudge(assign_weights(), encoder, batch_tokens, batch_size)

        return load_in_background

    @override
    def fits_beside_generator(self) -> bool:
        from geneval2.judges.offload.memory_plan import fits_beside_generator

        return fits_beside_generator(self.spec)


class PlainBackend(LocalBackend):
    @override
    def _estimate_seconds(self, plan: "MemoryPlan", size: tuple[int, int], atoms: Sequence[Atom]) -> float:
        from geneval2.judges.plain import list_forward_replies

        encoder = self.prompt_encoder
        prefix_length = encoder.count_prefix_tokens(size, atoms[0])
        lengths = [
            prefix_length + len(encoder.encode_after_image(atom)) + len(reply)
            for atom in atoms
            for reply in list_forward_replies(encoder.get_logprob_request(atom))
        ]
        return plan.estimate_seconds(sum(lengths), len(lengths) * prefix_length, pass_count=len(lengths))

    @override
    def load_judge(self, batch_size: int | None = None) -> Judge:
        from geneval2.judges.offload.loading import load_model
        from geneval2.judges.plain import PlainJudge

        encoder = self.prompt_encoder
        model, _, reserve_activation_memory = load_model(self.spec)
        return PlainJudge(model, encoder, reserve_activation_memory)


class VllmBackend(LocalBackend):
    engine_name = "vLLM"
    libraries = ("torch", "transformers", "vllm")

    @classmethod
    @override
    def resolve_spec(cls, settings: JudgeSettings) -> JudgeSpec:
        if not find_spec("vllm"):
            raise InputError("--backend vllm needs vLLM: pip install 'vllm>=0.32'. Or use --backend packed.")
        return super().resolve_spec(settings)

    @override
    def validate_model(self) -> None:
        _validate_vllm_support(self.spec)
        if self.spec.device == "cpu" and self.spec.memory_limit_bytes:
            raise InputError("vLLM can't enforce --judge-memory on a CPU. Use --backend packed.")

    @override
    def validate_atoms(self, atoms: Iterable[Atom]) -> None:
        from geneval2.judges.vllm.judge import validate_single_token_atoms

        validate_single_token_atoms(self.prompt_encoder, atoms)

    @override
    def load_judge(self, batch_size: int | None = None) -> Judge:
        from geneval2.judges.vllm.judge import VllmEngineJudge

        return VllmEngineJudge(self.prompt_encoder, batch_size)


class ServerBackend(JudgeBackend):
    """The client of `geneval2.serve` or `vllm serve`. Only the former provides `spec.server_info`."""

    is_remote = True

    @classmethod
    @override
    def resolve_spec(cls, settings: JudgeSettings) -> JudgeSpec:
        from geneval2.judges.remote.connection import find_served_model, list_models
        from geneval2.judges.remote.reward_server import SERVER_INFO_KEY, read_served_spec

        if settings.memory:
            raise InputError("--judge-memory has no effect on a server. Set the limit where the server starts.")
        client, models = list_models(settings.server)
        if isinstance(models, dict) and SERVER_INFO_KEY in models:
            return read_served_spec(settings, client.url, models[SERVER_INFO_KEY])

        if settings.dtype:
            raise InputError("--judge-dtype has no effect on a vLLM server. Give --dtype to `vllm serve`.")
        spec = read_judge_spec(settings)  # vLLM's client needs the tokenizer and the processor, but no weights.
        _validate_vllm_support(spec)
        spec = replace(spec, dtype="unknown", served=find_served_model(client, models, spec, settings.served_model))
        return replace(spec, official=spec.name == OFFICIAL_JUDGE) if spec.revision else add_checksum(spec)

    @override
    def get_cache_key_fields(self) -> CacheKey:
        fields = super().get_cache_key_fields()
        if self.spec.server_info:  # The server computes everything, so its URL and the local libraries don't matter.
            return {**fields, SERVER_FIELD: self.spec.server_info.fingerprint}
        assert self.spec.served
        return {
            **fields,
            DEVICE_FIELD: None,
            SERVER_FIELD: hash_json(astuple(self.spec.served)),
            VERSION_FIELD: answer_rules.JUDGE_VERSION,
            **get_library_versions("torch", "transformers"),
        }

    @cached_property
    def _vllm_prompt_encoder(self) -> "PromptEncoder":
        from geneval2.judges.prompt_encoder import PromptEncoder

        return PromptEncoder(self.spec)

    @override
    def validate_atoms(self, atoms: Iterable[Atom]) -> None:
        if self.spec.server_info:
            from geneval2.judges.remote.reward_server import RewardServerJudge

            RewardServerJudge(self.spec).validate_atoms(atoms)
        else:
            from geneval2.judges.vllm.judge import validate_single_token_atoms

            validate_single_token_atoms(self._vllm_prompt_encoder, atoms)

    @override
    def describe_run(self, images: Sequence[PlannedImage]) -> str:
        assert self.spec.served
        url = self.spec.served.url
        return f"Judge: {self.spec.name} behind {url}, whose speed is unknown. {len(images):,} images to judge."

    @override
    def load_judge(self, batch_size: int | None = None) -> Judge:
        if self.spec.server_info:
            from geneval2.judges.remote.reward_server import RewardServerJudge

            return RewardServerJudge(self.spec, batch_size)
        from geneval2.judges.vllm.judge import VllmServerJudge

        return VllmServerJudge(self._vllm_prompt_encoder, batch_size)


def _validate_vllm_support(spec: JudgeSpec) -> None:
    if not (spec.adapter.supports_vllm and spec.answer_rule == OFFICIAL_RULE):
        raise InputError(
            f"--backend {spec.backend} reads one token, so it supports only Qwen3-VL under the {OFFICIAL_RULE} rule, "
            f"not {spec.name} under {spec.answer_rule}. Use --backend packed or plain."
        )


BACKENDS: dict[BackendName, type[JudgeBackend]] = {
    "packed": PackedBackend,
    "plain": PlainBackend,
    "vllm": VllmBackend,
    "server": ServerBackend,
    "function": FunctionBackend,
}


def create_backend(spec: JudgeSpec) -> JudgeBackend:
    return BACKENDS[spec.backend](spec)


def load_judge(spec: JudgeSpec, batch_size: int | None = None) -> Judge:
    """Check and load a judge, without the cache or the isolation from the caller's settings that `cache` adds."""
    return create_backend(spec).load_judge(batch_size)


def resolve_judge(
    name: str = OFFICIAL_JUDGE, backend: BackendName = "packed", device: str | None = "cpu", **options: Any
) -> JudgeSpec:
    """Locate or download a judge. `options` are the other fields of `JudgeSettings`.

    A judge that can't run on this machine is rejected before its weights are downloaded.
    """
    # A function chooses its own device, and looking for a GPU would import torch.
    device = str(device or "cpu") if backend == "function" else resolve_device(device)
    settings = JudgeSettings(name=name, backend=backend, device=device, **options)
    return BACKENDS[backend].resolve_spec(settings)
