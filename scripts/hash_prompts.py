"""Write the hashes by which aurora.train recognizes the official prompts among its captions."""

from aurora.data.contamination import HASHES_FILE, hash_caption
from geneval2.benchmarks.geneval2 import load_prompts

if __name__ == "__main__":
    HASHES_FILE.write_text("".join(sorted(f"{hash_caption(prompt.text)}\n" for prompt in load_prompts())))
