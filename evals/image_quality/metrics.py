"""FID and CMMD. With any other feature network, the metrics are named "FD (name)" and "MMD (name)"."""

from collections.abc import Callable, Sequence
from itertools import batched
from pathlib import Path

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torch_fidelity.metric_fid import KEY_METRIC_FID, fid_features_to_statistics, fid_statistics_to_metric
from torchvision.transforms.functional import normalize, pil_to_tensor

from aurora.common.errors import InputError
from aurora.common.files import read_json
from aurora.common.hashing import hash_files, hash_json
from aurora.common.hub import download_snapshot
from aurora.common.logs import create_progress_bar
from geneval2.images.loading import load_image

KERNEL_CHUNK_ROWS = 1024
KERNEL_SIGMA = 10
CLIP_MODEL = "openai/clip-vit-large-patch14-336"
BATCH_SIZE = 32
# Increment this whenever the same images would give a different distance, to invalidate cached distances.
FEATURES_VERSION = 1
Embed = Callable[[Sequence[Image.Image]], Tensor]
_FALLBACK_HINT = "Without them, choose --features facebook/dinov2-small."


def compute_frechet_distance(first: Tensor, second: Tensor) -> float:
    statistics = (fid_features_to_statistics(features.double()) for features in (first, second))
    return fid_statistics_to_metric(*statistics, verbose=False)[KEY_METRIC_FID]


def _compute_mean_kernel(x: Tensor, y: Tensor) -> float:
    """Return the mean of the Gaussian kernel over all pairs of a row of `x` and a row of `y`."""
    sums = []
    for rows in x.split(KERNEL_CHUNK_ROWS):
        squared_distances = torch.cdist(rows, y).square()  # (rows, len(y))
        sums.append(float(torch.exp(-squared_distances / (2 * KERNEL_SIGMA**2)).sum()))
    return sum(sums) / (len(x) * len(y))


def compute_mmd(first: Tensor, second: Tensor) -> float:
    """Return the maximum mean discrepancy of two (images, features) tensors, as CMMD defines it (arXiv 2401.09603).

    The features are scaled to unit length, the kernel matrices keep their diagonals, and the result is scaled by 1000.
    """
    x = F.normalize(first.double())
    y = F.normalize(second.double())
    return 1000 * (_compute_mean_kernel(x, x) + _compute_mean_kernel(y, y) - 2 * _compute_mean_kernel(x, y))


def _load_inception(device: str) -> Embed:
    from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3

    try:
        network = FeatureExtractorInceptionV3("inception-v3-compat", ["2048"]).to(device)
    except (OSError, RuntimeError) as error:
        raise InputError(f"Can't fetch FID's Inception weights ({type(error).__name__}). {_FALLBACK_HINT}") from error

    def embed_images(images: Sequence[Image.Image]) -> Tensor:
        # The images keep their sizes, because the network resizes them itself, as the TensorFlow original did.
        pixels = [pil_to_tensor(image)[None].to(device) for image in images]  # (1, 3, height, width) each
        all_one_size = len({image.size for image in images}) == 1
        batches = [torch.cat(pixels)] if all_one_size else pixels
        return torch.cat([network(batch)[0] for batch in batches])  # (images, 2048)

    return embed_images


def _resolve_model_directory(name: str) -> Path:
    if Path(name).is_dir():
        return Path(name)
    hint = _FALLBACK_HINT if name == CLIP_MODEL else ""
    directory = download_snapshot(name, "the features", ["*.json", "*.safetensors"], hint=hint)
    if not any(directory.glob("*.safetensors")):
        download_snapshot(name, "the features", ["pytorch_model.bin"], directory.name, hint)
    return directory


def _load_transformer(name: str, directory: Path, device: str) -> Embed:
    """Return a function that embeds antialiased center crops, as CLIP's projected embedding or DINOv2's class token."""
    from transformers import AutoModel

    family = read_json(directory / "config.json").get("model_type")
    preprocessor = read_json(directory / "preprocessor_config.json")
    if family not in ("clip", "dinov2"):
        raise InputError(f"--features must be a CLIP or DINOv2 model, but the model type of {name} is {family}.")
    network, loading_info = AutoModel.from_pretrained(directory, dtype=torch.float32, output_loading_info=True)
    if loading_info["missing_keys"]:
        raise InputError(f"{name} lacks weights such as {min(loading_info['missing_keys'])}.")
    network = network.to(device)
    side = network.config.vision_config.image_size if family == "clip" else 224

    def crop_and_resize(image: Image.Image) -> Tensor:
        pixels = pil_to_tensor(image)[None].to(device) / 255
        crop_size = min(image.size)
        top = (image.height - crop_size) // 2
        left = (image.width - crop_size) // 2
        center = pixels[..., top : top + crop_size, left : left + crop_size]
        return F.interpolate(center, side, mode="bicubic", antialias=True).clamp(0, 1)

    def embed_images(images: Sequence[Image.Image]) -> Tensor:
        pixels = torch.cat([crop_and_resize(image) for image in images])  # (images, 3, side, side)
        pixels = normalize(pixels, preprocessor["image_mean"], preprocessor["image_std"])
        if family == "clip":
            return network.visual_projection(network.vision_model(pixels).pooler_output)
        return network(pixels).pooler_output

    return embed_images


class ImageQualityMetrics:
    def __init__(self, features: str | None, device: str) -> None:
        """`features` names a CLIP or DINOv2 model. None means the standard networks: Inception and CLIP."""
        inception = _load_inception(device) if features is None else None
        directory = _resolve_model_directory(features or CLIP_MODEL)
        files = sorted(path for path in directory.iterdir() if path.is_file())
        self.key = hash_json([features, hash_files(files), FEATURES_VERSION])
        embed = _load_transformer(features or CLIP_MODEL, directory, device)
        suffix = f"({Path(features or CLIP_MODEL).name})"
        names = ("FID", "CMMD") if inception else (f"FD {suffix}", f"MMD {suffix}")
        self._distances = {names[0]: (inception or embed, compute_frechet_distance), names[1]: (embed, compute_mmd)}

    @torch.inference_mode()
    def extract_features(self, paths: Sequence[Path]) -> dict[Embed, Tensor]:
        """Return each network's features (images, features)."""
        if len(paths) < 2:
            raise InputError(f"A distance needs at least 2 images in each set, not {len(paths)}.")
        parts: dict[Embed, list[Tensor]] = {embed: [] for embed, _ in self._distances.values()}
        for batch in create_progress_bar(list(batched(paths, BATCH_SIZE)), "Features", unit="batch"):
            images = [load_image(path) for path in batch]
            for embed, features in parts.items():
                features.append(embed(images).cpu())
        return {embed: torch.cat(features) for embed, features in parts.items()}

    def compute_distances(self, first: dict[Embed, Tensor], second: dict[Embed, Tensor]) -> dict[str, float]:
        return {name: distance(first[embed], second[embed]) for name, (embed, distance) in self._distances.items()}
