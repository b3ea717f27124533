"""Converting checkpoints: a format's reader returns a `SourceModel`, which becomes a `StockModel` and is written."""
