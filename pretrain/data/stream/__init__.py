"""The example stream: the spans of a corpus, in an order in which any rank can seek."""
