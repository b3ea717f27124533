"""The stages from an experiment to a tokenizer, data, a model and an engine."""
