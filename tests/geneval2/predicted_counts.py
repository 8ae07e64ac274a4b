"""Predict counts in a few images. This also runs in vLLM's environment, which has no pytest."""

import sys

from PIL import Image

from geneval2 import SoftTIFA
from geneval2.synthetic.grammar import generate_prompts


def predict_counts(judge, **flags):
    images = [Image.new("RGB", (256, 256), color) for color in ("red", "green", "white", "black")]
    return [count for score in SoftTIFA(judge, **flags).score(images, generate_prompts(4)) for count in score.seen]


if __name__ == "__main__":
    print(predict_counts(sys.argv[1], backend="vllm"))
