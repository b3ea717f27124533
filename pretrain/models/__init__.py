"""Stock transformers models, run on packed rows."""
