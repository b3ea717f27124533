# What recipes/banking_adaptation.yaml gains. docs/recipes.md has the command and the results.
seeds: 3
learning_rates: [1.0e-4, 2.0e-4, 4.0e-4]
tasks:
  banking77:
    train: ../../shared/data/labelled/banking77_train.jsonl
    test: ../../shared/data/labelled/banking77_test.jsonl
    examples_per_class: 10
