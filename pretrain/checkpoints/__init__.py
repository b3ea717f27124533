"""Our checkpoint format: safetensors and JSON, by parameter name, for any number of ranks and any ZeRO stage."""
