"""The callbacks that every rank runs. Those of users run on the first rank only: see `metrics.callback`."""
