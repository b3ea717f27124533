# The tasks on which the recipes are chosen and scored:
#   pretrain scorecard runs/cpu_30min --suite benchmarks/suite.yaml --output runs/scorecard
seeds: 3
tasks:
  blimp:
    minimal_pairs: ../../shared/data/tasks/blimp
    validation_pairs: 100
  banking77:
    train: ../../shared/data/labelled/banking77_train.jsonl
    test: ../../shared/data/labelled/banking77_test.jsonl
    examples_per_class: 10
  wnut17:
    train: ../../shared/data/tasks/wnut17/wnut17train.conll
    validation: ../../shared/data/tasks/wnut17/emerging.dev.conll
    test: ../../shared/data/tasks/wnut17/emerging.test.annotated
  ud_tags:
    train: ../../shared/data/tasks/ud_ewt/en_ewt-ud-dev.conllu.xz
    test: ../../shared/data/tasks/ud_ewt/en_ewt-ud-test.conllu.xz
    max_examples: 500
    metric: accuracy
  stsb:
    train: ../../shared/data/tasks/stsb/stsb-en-train.csv
    validation: ../../shared/data/tasks/stsb/stsb-en-dev.csv
    test: ../../shared/data/tasks/stsb/stsb-en-test.csv
