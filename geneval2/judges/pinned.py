"""The benchmarks' official judges, each pinned to a Hub commit and recognized by its files' checksums."""

from collections.abc import Mapping
from dataclasses import dataclass

from geneval2.judges.answer_rules import OFFICIAL_JUDGE, OFFICIAL_REVISION

# transformers reads these instead of official files, or in addition to them. Other extra files have no effect.
OVERRIDING_FILES = (
    "adapter_config.json",
    "added_tokens.json",
    "chat_template.jinja",
    "model.safetensors",
    "processor_config.json",
    "special_tokens_map.json",
)


@dataclass
class PinnedJudge:
    name: str
    revision: str
    checksums: Mapping[str, str]  # The SHA-256 of each file that can change a score.

    def list_differences(self, checksums: Mapping[str, str]) -> list[str]:
        """List how the files with these `checksums` differ from this judge's."""
        expected = self.checksums
        changed = [f"{name} differs" for name in expected if name in checksums and checksums[name] != expected[name]]
        missing = [f"{name} is missing" for name in expected if name not in checksums]
        added = [f"{name} was added" for name in OVERRIDING_FILES if name in checksums and name not in expected]
        return changed + missing + added


QWEN3_VL_8B = PinnedJudge(
    OFFICIAL_JUDGE,
    OFFICIAL_REVISION,
    {
        "chat_template.json": "5c72a170d2a4a1a3bc5adad2e689ae28138a9700e5b8c96c0266331e86c0acce",
        "config.json": "5cd452860dc1e9c29dd71cc3cef7f39b338b7a40793f7a260655c2d3568f3661",
        "generation_config.json": "8469742d1fce0de951c8909b26a2c0c0d8490837ce476efb114da9e0cefc4d44",
        "merges.txt": "599bab54075088774b1733fde865d5bd747cbcc7a547c5bc12610e874e26f5e3",
        "model-00001-of-00004.safetensors": "d5d0aef0eb170fc7453a296c43c0849a56f510555d3588e4fd662bb35490aefa",
        "model-00002-of-00004.safetensors": "8be88fb5501e4d5719a6d4cc212e6a13480330e74f3e8c77daa1a68f199106b5",
        "model-00003-of-00004.safetensors": "83de00eafe6e0d57ccd009dbcf71c9974d74df2f016c27afb7e95aafd16b2192",
        "model-00004-of-00004.safetensors": "0a88b98e9f96270973f567e6a2c103ede6ccdf915ca3075e21c755604d0377a5",
        "model.safetensors.index.json": "520b2e05079402e9468a8701d03d1154d14b2599593afb6effa7fb60c1bff070",
        "preprocessor_config.json": "27225450ac9c6529872ee1924fcb0962ff5634834f817040f444118116f4e516",
        "tokenizer.json": "a5d85b6dcc535e6b93115a9ef287e6132fdbf30270da6218194ba742261173c7",
        "tokenizer_config.json": "c2da771801886ad9ae98181793ffd3dfb7f1af30f6f7c6a4e15d7dbba52e2399",
        "video_preprocessor_config.json": "7768af27c1fafa9cc9011c1dc20067e03f8915e03b63504550e11d5066986d13",
        "vocab.json": "ca10d7e9fb3ed18575dd1e277a2579c16d108e32f27439684afa0e10b1440910",
    },
)
QWEN2_5_VL_7B = PinnedJudge(
    "Qwen/Qwen2.5-VL-7B-Instruct",
    "cc594898137f460bfe9f0759e9844b3ce807cfb5",
    {
        "chat_template.json": "ad60d90252ed0b0705ba14e2d0ad0fec0beac1ea955642b54059b36052d8bc96",
        "config.json": "77d9ec7321cc572e3579e2c84799c9cadaded63c49ce93b101733349fc330c43",
        "generation_config.json": "0a3aea82869fe29f20dc95ccf3e2bcff380eca1f5ad6447a4a4b37110b08e43e",
        "merges.txt": "599bab54075088774b1733fde865d5bd747cbcc7a547c5bc12610e874e26f5e3",
        "model-00001-of-00005.safetensors": "e97b877e47fde53a6c6e77aafb36e58e91ee9d95c4a3eeac6f1b5c0e6a1c986e",
        "model-00002-of-00005.safetensors": "a9a300a43b4724eee2abe7c18ceb26768d0ab011eb0cad19d9bfd2476a24d024",
        "model-00003-of-00005.safetensors": "111223d173e00bbee81cba1216fad28668df3476706b7fd26f4d5b50f8b3a507",
        "model-00004-of-00005.safetensors": "ef47f634fa57d46ee134edcc09f34085a47da1e16c12a2abe0d67118be6d72ed",
        "model-00005-of-00005.safetensors": "0c859795ad3a627a9b95bcb762e059d5b768a4a36fdd4affeff269d93fdecc67",
        "model.safetensors.index.json": "73b333b0b16e5286ddba615d2caebcd495cf7e616f52eb217a81781393d79de9",
        "preprocessor_config.json": "f2058c716eef96ccaed1cc1e2d0c08306b62586d535b28d9d08e691b2fab7ca0",
        "tokenizer.json": "c0382117ea329cdf097041132f6d735924b697924d6f6fc3945713e96ce87539",
        "tokenizer_config.json": "4abd3520120e266da84c0864fee064d1fb10806f02225911a47253dd38dc5f56",
        "vocab.json": "ca10d7e9fb3ed18575dd1e277a2579c16d108e32f27439684afa0e10b1440910",
    },
)
PINNED_JUDGES = (QWEN3_VL_8B, QWEN2_5_VL_7B)


def find_pinned_by_name(name: str) -> PinnedJudge | None:
    """Hub names are not case-sensitive."""
    return next((judge for judge in PINNED_JUDGES if judge.name.lower() == name.lower()), None)


def find_pinned_by_checksums(checksums: Mapping[str, str]) -> PinnedJudge | None:
    return next((judge for judge in PINNED_JUDGES if not judge.list_differences(checksums)), None)
