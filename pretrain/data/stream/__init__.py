"""From a corpus to an ordered stream of spans that any rank can seek in."""
