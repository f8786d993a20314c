"""The quantization_config of a checkpoint. Every quantization but FP8 is refused."""

from typing import Any

from llamita.kernels.errors import LlamitaError

METHODS = ("fp8", "fbgemm_fp8", "compressed-tensors")
# In these, a tensor holds one value for each weight.
PLAIN_FORMATS = ("float-quantized", "naive-quantized", "dense")


def fp8_block(quantization: Any) -> tuple[int, int]:
    """The outputs and inputs under one scale, for a matrix that has more than one scale for each row."""
    if not isinstance(quantization, dict):
        raise LlamitaError(f"quantization_config must be an object, not {quantization!r}")
    method = quantization.get("quant_method", "a method that is not named")
    if method not in METHODS:
        raise _unsupported(method)
    # The weights are rotated, and right only for rotated inputs.
    if quantization.get("transform_config"):
        raise _unsupported(f"{method} and a transform_config")
    try:
        stated = (
            _group_blocks(quantization)
            if method == METHODS[2]
            else [quantization.get("weight_block_size")]
        )
    except AttributeError as error:
        raise LlamitaError(
            "quantization_config must hold its groups and their weights as objects"
        ) from error
    blocks = {_block(each) for each in stated if each} or {(128, 128)}
    if len(blocks) > 1:
        raise _unsupported(f"blocks of several sizes, {sorted(blocks)}")
    return blocks.pop()


def _group_blocks(quantization: dict[str, Any]) -> list[Any]:
    """Groups have any names, and each may have a format of its own."""
    if (sparsity := (quantization.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise _unsupported(f"compressed-tensors in format {sparsity}")
    blocks = []
    for group in (quantization.get("config_groups") or {}).values():
        group = {} if isinstance(group, list) else group  # the name of a preset, with its targets
        format = group.get("format") or quantization.get("format") or "dense"
        weights = group.get("weights") or {}
        if format not in PLAIN_FORMATS:
            raise _unsupported(f"compressed-tensors in format {format}")
        for name, expected in (("type", "float"), ("num_bits", 8), ("symmetric", True)):
            if weights.get(name, expected) != expected:
                raise _unsupported(f"compressed-tensors whose weights have {name} {weights[name]}")
        # Then a group's inputs are not neighbours.
        if weights.get("actorder") in (True, "group", "dynamic"):
            raise _unsupported(
                f"compressed-tensors whose weights have actorder {weights['actorder']}"
            )
        grouped = weights.get("group_size") not in (None, -1)
        blocks.append([1, weights["group_size"]] if grouped else weights.get("block_structure"))
    return blocks


def _block(stated: Any) -> tuple[int, int]:
    match (
        [int(side) if side.isdecimal() else 0 for side in stated.split("x")]
        if isinstance(stated, str)
        else stated
    ):
        case [int(height), int(width)] if height > 0 and width > 0:
            return height, width
    raise LlamitaError(f"the FP8 block size must be two positive whole numbers, not {stated!r}")


def _unsupported(how: object) -> LlamitaError:
    return LlamitaError(
        f"the checkpoint is quantized with {how}; supported is FP8 from {', '.join(METHODS)}"
    )
