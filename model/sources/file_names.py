"""The names of files of weights. Importing this does not load torch."""

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
ADAPTER_WEIGHTS, PACKED_WEIGHTS = "adapter_model.safetensors", "weights.safetensors"
