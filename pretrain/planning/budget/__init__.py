"""`plan --budget`: the experiment that suits a time, a machine and a corpus."""
