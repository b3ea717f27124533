# The tasks on which benchmarks/distillation.py scores its students.
seeds: 3
learning_rates: [2.0e-4]
tasks:
  banking77:
    train: ../../shared/data/labelled/banking77_train.jsonl
    test: ../../shared/data/labelled/banking77_test.jsonl
    examples_per_class: 10
  ud_tags:
    train: ../../shared/data/tasks/ud_ewt/en_ewt-ud-dev.conllu.xz
    test: ../../shared/data/tasks/ud_ewt/en_ewt-ud-test.conllu.xz
    max_examples: 500
    metric: accuracy
