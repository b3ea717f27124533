"""The keys of metrics.jsonl that several packages read."""

import re

SOURCE_LOSS = re.compile(r"eval_source_(\d+)_loss")
"""The validation loss of one source of a mixture, by its place in data.train."""
PAIRS_ACCURACY = "minimal_pairs_accuracy"
EMBEDDING_METRICS = ("similarity_", "retrieval_")
"""How the keys of those evaluations begin."""
