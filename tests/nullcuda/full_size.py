"""Writes a FLUX.2 pipeline of the real size, and four captioned pictures: `python -m tests.nullcuda.full_size FOLDER`.

The weights are zeros in sparse files, so their 105 GiB take no room on disk.
"""

import json
import sys
from pathlib import Path

import diffusers
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

SHARD_BYTES = 10 * 10**9
TYPE_NAMES = {torch.bfloat16: "BF16", torch.float32: "F32", torch.int64: "I64"}
COLOURS = ("red", "green", "blue", "yellow")
MISTRAL = {"vocab_size": 131072, "hidden_size": 5120, "intermediate_size": 32768, "num_hidden_layers": 40}
# FLUX.2 reads the hidden states of layers 10, 20 and 30, at the real width.
SMALL_MISTRAL = {"vocab_size": 16, "hidden_size": 5120, "intermediate_size": 8, "num_hidden_layers": 31}
SMALL_MISTRAL |= {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 8}
PARTS = {
    "scheduler": ["diffusers", "FlowMatchEulerDiscreteScheduler"],
    "text_encoder": ["transformers", "Mistral3ForConditionalGeneration"],
    "tokenizer": ["transformers", "PixtralProcessor"],
    "transformer": ["diffusers", "Flux2Transformer2DModel"],
    "vae": ["diffusers", "AutoencoderKLFlux2"],
}


def write_pipeline(root, text_sizes=MISTRAL):
    text_config = {"model_type": "mistral", "head_dim": 128, "sliding_window": None} | text_sizes
    config = transformers.Mistral3Config(tie_word_embeddings=False, text_config=text_config, dtype="bfloat16")
    with torch.device("meta"):
        encoder = transformers.Mistral3ForConditionalGeneration(config).bfloat16()
        transformer, vae = diffusers.Flux2Transformer2DModel().bfloat16(), diffusers.AutoencoderKLFlux2()
    for name, model in (("transformer", transformer), ("vae", vae)):
        model.save_config(root / name)
        _write_weights(model.state_dict(), root / name, "diffusion_pytorch_model")
    config.save_pretrained(root / "text_encoder")
    _write_weights(encoder.state_dict(), root / "text_encoder", "model")
    diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True).save_config(root / "scheduler")
    _processor().save_pretrained(root / "tokenizer")
    index = {"_class_name": "Flux2Pipeline", "_diffusers_version": diffusers.__version__} | PARTS
    (root / "model_index.json").write_text(json.dumps(index))


def write_pictures(folder):
    folder.mkdir(exist_ok=True)
    for colour in COLOURS:
        Image.new("RGB", (1024, 1024), colour).save(folder / f"{colour}.png")
        (folder / f"{colour}.txt").write_text(f"{colour}\n")


def _processor():
    vocabulary = {word: index for index, word in enumerate(("<pad>", "<unk>", *COLOURS))}
    words = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    template = "{{ messages[-1].content[0].text }}"
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", unk_token="<unk>", chat_template=template
    )
    images = transformers.PixtralImageProcessor()
    return transformers.PixtralProcessor(image_processor=images, tokenizer=tokenizer, chat_template=template)


def _write_weights(weights, folder, stem):
    shards = [{}]
    for name, weight in weights.items():
        if sum(each.nbytes for each in shards[-1].values()) + weight.nbytes > SHARD_BYTES:
            shards.append({})
        shards[-1][name] = weight
    if len(shards) == 1:
        _write_shard(weights, folder / f"{stem}.safetensors")
        return
    files = {}
    for number, shard in enumerate(shards, 1):
        file = f"{stem}-{number:05}-of-{len(shards):05}.safetensors"
        _write_shard(shard, folder / file)
        files |= dict.fromkeys(shard, file)
    index = {"metadata": {"total_size": sum(each.nbytes for each in weights.values())}, "weight_map": files}
    (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index))


def _write_shard(weights, path):
    """A safetensors header, and a hole where the values would be. The widest types come first, to stay aligned."""
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for name, weight in sorted(weights.items(), key=lambda item: -item[1].element_size()):
        offsets = [end, end + weight.nbytes]
        header[name] = {"dtype": TYPE_NAMES[weight.dtype], "shape": list(weight.shape), "data_offsets": offsets}
        end += weight.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)


if __name__ == "__main__":
    write_pipeline(Path(sys.argv[1]))
    write_pictures(Path(sys.argv[1], "pictures"))
