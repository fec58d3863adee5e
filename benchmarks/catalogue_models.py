"""Every architecture of transformers at toy size, made by shrinking its default config."""

import contextlib
import copy
import dataclasses
import itertools
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

from autoplace.cli import transformers_inputs
from autoplace.cli.example_sizes import Sizes
from tests.zoo import DIFFUSION_MODELS, outputs_of

WIDTH, HEADS, VOCABULARY, PIXELS = 32, 2, 128, 32
SIZES = Sizes(batch=2, tokens=12, width=PIXELS, height=PIXELS)
MOST_PARAMETERS, MOST_MODULES = 4_000_000, 700

# A model with a head is preferred, since its loss and its tied weights are part of the test.
CLASSES = {
    **modeling_auto.MODEL_MAPPING_NAMES,
    **modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    **modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    **modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    **modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
}
TRANSFORMERS = sorted(CLASSES)
DIFFUSERS = [f"diffusers/{name}" for name in DIFFUSION_MODELS]

# The first pattern that matches a field's name gives its largest value.
LIMITS = [
    (r"vocab", VOCABULARY),
    (r"(layers?|depths?|blocks)$|^num_layers|layers_per|^n_layer", 2),
    (r"per_tok|top_?k$|^top_k|experts_per", 2),
    (r"^n_groups?$|topk_group|shared_experts?$|first_k_dense", 1),
    (r"experts$", 4),
    (r"heads?$|query_groups", HEADS),
    (r"qk_(no|ro)pe_head_dim|rotary_dim", WIDTH // HEADS // 2),
    (r"head_(dim|size)|^d_kv$|^d_head$|kv_channels|dim_head", WIDTH // HEADS),
    (r"position|n_ctx|seq_len|context_length", 64),
    (r"(image|img|crop)_size", PIXELS),
    (r"patch_size", 8),
    (r"queries|codebook_size|chunk_size|state_size|d_state|num_frames|frames_per", 8),
    (
        r"hidden|dims?$|_dim_|dimension|^d_|embd|embed|intermediate|inner|width|channels|ffn|rank|filters|_sizes?$",
        WIDTH,
    ),
]


def shrunk_value(name, value, keep):
    if isinstance(value, (list, tuple)):
        return type(value)(shrunk_value(name, item, keep) for item in value)
    if type(value) is not int or (keep and re.search(keep, name)):
        return value
    if re.search(r"token_(id|index)|_(idx|id)$", name):
        return value if value < VOCABULARY else VOCABULARY - 1 - value % 23
    return min(value, next((limit for pattern, limit in LIMITS if re.search(pattern, name)), value))


def shrunk_fields(config, keep, derive):
    """`derive` leaves out what the class works out for itself, such as one kind of attention for each layer."""
    depth = getattr(config, "num_hidden_layers", None)
    defaults = {field.name: field.default for field in dataclasses.fields(config)}
    fields = {}
    for name, value in vars(config).items():
        if isinstance(value, transformers.PretrainedConfig):
            fields[name] = {"model_type": value.model_type, **shrunk_fields(value, keep, derive)}
        elif name not in defaults or name.startswith("_"):
            continue
        elif (
            isinstance(value, (list, tuple))
            and len(value) == depth
            and depth > 4
            and not re.search(keep or "$^", "layers")
        ):
            kinds = list(dict.fromkeys(map(str, value)))
            fields[name] = shrunk_value(name, [value[list(map(str, value)).index(kinds[-1])]] * 2, keep)
            fields[name][0] = shrunk_value(name, value[0], keep)
        elif type(value) is float and re.search(r"(attention|attn).*drop|^dropout(_rate)?$|layerdrop", name):
            fields[name] = 0.0  # a GPU fuses attention with dropout, and a simulated device cannot
        elif isinstance(value, dict) and (sections := value.get("mrope_section")):
            fields[name] = value | {"mrope_section": [2] * (len(sections) - 1) + [10 - 2 * len(sections)]}
        elif not (derive and defaults[name] is None and type(value) is int):
            fields[name] = shrunk_value(name, value, keep)
    if fields.get("pad_token_id", 0) is None:
        fields["pad_token_id"] = 0
    if fields.get("decoder_start_token_id", 0) is None:
        fields["decoder_start_token_id"] = 0
    return fields


def shrunk_models(name):
    kind = CLASSES[name]
    kind = getattr(transformers, kind if isinstance(kind, str) else kind[0])
    default = kind.config_class()
    keeps = (None, r"image_size|patch_size|mel|position", r"head_dim|_sizes$|channels$|dims$", r"layers$")
    for keep, derive in itertools.product(keeps, (True, False)):
        with contextlib.suppress(Exception):
            with torch.device("meta"):
                empty = kind(kind.config_class(**shrunk_fields(default, keep, derive)))
            values = sum(weight.numel() for weight in (*empty.parameters(), *empty.buffers()))
            if values <= MOST_PARAMETERS and len(list(empty.modules())) <= MOST_MODULES:
                torch.manual_seed(0)
                yield kind(empty.config).float().eval()


def filled(value):
    if not isinstance(value, torch.Tensor):
        return value
    return torch.randn(value.shape) if value.is_floating_point() else value


def with_values(inputs):
    ids = {name: torch.randint(3, 40, x.shape) for name, x in inputs.items() if name.endswith(("ids", "labels"))}
    return {name: filled(value) for name, value in inputs.items()} | ids


def loss_of(result):
    """The loss that a plan assumes: the model's own, else a squared error on its first output."""
    outputs = [output for output in outputs_of(result) if output.requires_grad]
    if scalars := [output for output in outputs if output.dim() == 0]:
        return sum(scalars[1:], scalars[0])
    error = torch.nn.functional.mse_loss(outputs[0], outputs[0].detach() + 1)
    return sum((output.sum() for output in outputs[1:]), error)


def build(name):
    """A model in eval mode and inputs with which it trains on the CPU, or `LookupError`."""
    torch.manual_seed(0)
    if name in DIFFUSERS:
        return DIFFUSION_MODELS[name.partition("/")[2]]()
    cause = "no shrunk config builds"
    try:
        for model in shrunk_models(name):
            cause = "no known inputs"
            for inputs in map(with_values, transformers_inputs.guesses(model, SIZES, train=True, as_encoder=False)):
                try:
                    loss = loss_of(copy.deepcopy(model).train()(**inputs))  # a call may leave state behind
                    loss.backward()
                    if loss.isfinite():
                        return model, inputs
                except Exception as error:
                    cause = f"{type(error).__name__}: {error}"
            if cause == "no known inputs":
                break
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
    raise LookupError(cause)
