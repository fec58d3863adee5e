"""What a config's `quantization_config` says that the weights will be, once they are loaded."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn

_SKIP_LISTS = ("llm_int8_skip_modules", "modules_to_not_convert", "ignore", "ignored_layers")


class Scheme(NamedTuple):
    method: str
    bytes_per_value: float  # with scales and zero points
    takes_experts: bool  # banks of experts are stacks of matrices, outside any linear layer
    skipped: tuple[str, ...] = ()


def config_of(model: nn.Module) -> Mapping[str, Any] | None:
    """The settings of a model that has no weights yet. A loaded model's weights speak for themselves."""
    config = vars(model).get("quantization_config") or getattr(
        getattr(model, "config", None), "quantization_config", None
    )
    if config is None or not all(weight.is_meta and type(weight) is nn.Parameter for weight in model.parameters()):
        return None
    fields = config.to_dict() if hasattr(config, "to_dict") else config
    return fields if isinstance(fields, Mapping) else {}


def is_abandoned(config: Mapping[str, Any]) -> bool:
    """Whether transformers would widen these weights here, as it loads or first uses them, for lack of kernels."""
    is_unpacked_at_first_use = config.get("quant_method") == "compressed-tensors" and not config.get(
        "use_optimized_inference"
    )
    if config.get("dequantize") or is_unpacked_at_first_use:
        return True
    try:
        from transformers.quantizers import AutoHfQuantizer

        quantizer = AutoHfQuantizer.from_config(dict(config), pre_quantized=True)
        if hasattr(quantizer.quantization_config, "dequantize"):
            quantizer.validate_environment(device_map=None)
    except Exception:  # then the loader fails too, and says why
        return False
    return bool(getattr(quantizer.quantization_config, "dequantize", False))


def scheme_of(config: Mapping[str, Any]) -> Scheme | None:
    """None for a method whose sizes are not known here."""
    try:
        method = str(getattr(name := config.get("quant_method", "bitsandbytes"), "value", name))
        size = _bytes_per_value(method, config)
        skipped = tuple(str(name) for key in _SKIP_LISTS for name in config.get(key) or ())
    except (AttributeError, KeyError, TypeError, ValueError, ZeroDivisionError):
        return None
    return Scheme(method, size, method != "bitsandbytes", skipped) if size and 0 < size < 4 else None


def _bytes_per_value(method: str, config: Mapping[str, Any]) -> float | None:
    if method == "bitsandbytes":
        if config.get("load_in_4bit"):
            return 0.5 + (1 + 4 / 256 if config.get("bnb_4bit_use_double_quant") else 4) / 64
        return _grouped(8, None) if config.get("load_in_8bit") else None
    if method in ("gptq", "awq", "auto-round"):
        return _grouped(config.get("bits", 4), config.get("group_size", 128))
    if method == "compressed-tensors":
        weights = [group["weights"] for group in config["config_groups"].values()]
        return max(_grouped(each["num_bits"], each.get("group_size")) for each in weights)
    if method == "quanto":
        bits = int(str(config.get("weights") or config["weights_dtype"])[-1])
        return _grouped(bits, 128 if bits < 8 else None)
    return {"fp8": _grouped(8, None), "fbgemm_fp8": _grouped(8, None), "mxfp4": 0.5 + 1 / 32}.get(method)


def _grouped(bits: int, group: int | None) -> float:
    """Four bytes for each group's scale and zero point. Without groups each row has them, and rows are long."""
    return bits / 8 + 4 / (group if group and group > 0 else 1024)
